// lender_deposit: moves collateral into the vault, all of the amount or none. Nothing gives it back.
//
// Arguments: collateral_amount (u64)
// Accounts:  user (signer), user_collateral (writable), pool (writable), pool_collateral (writable),
//            lender (writable), token_program
#pragma once

#include "mining_pool/lender.h"
#include "mining_pool/pool.h"

static Status handle_lender_deposit(Call *call) {
    u64 amount;
    READ(&call->arguments, amount);

    Account *user, *source, *pool_account, *vault, *lender_account;
    Pool *pool;
    TRY(take_signer(call, "user", &user));
    TRY(take_token_account(call, "user_collateral", &source));
    TRY(take_pool(call, &pool_account, &pool));
    TRY(take_token_account(call, "pool_collateral", &vault));
    TRY(take_fixed(call, &LENDER, &lender_account));
    TRY(take_token_program(call));

    TRY(check_own_tokens(source, user, &pool->collateral_mint));
    TRY(check_writable(pool_account));
    TRY(check_vault(vault, pool_account, &pool->collateral_mint));
    TRY(check_lender(call, lender_account, pool_account, user));

    Lender *lender = (Lender *)lender_account->data;
    REQUIRE(!pool->freeze, PoolFreezeIsTrue);
    u64 total = add_u64(pool->total_deposited_collateral_amount, amount);
    REQUIRE(total <= pool->max_deposit_collateral_amount, ParamsCollateralAmountIsTooLarge);

    transfer_tokens(call, &(Transfer){source, vault, user, amount}, nullptr);
    lender->deposited_collateral_amount = add_u64(lender->deposited_collateral_amount, amount);
    pool->total_deposited_collateral_amount = total;
    return OK;
}
