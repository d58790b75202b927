// lender_claim: pays a lender rewards, up to its share of all that were ever paid in.
//
// Arguments: redeemable_amount (u64)
// Accounts:  user (signer), user_redeemable (writable), pool (writable), pool_redeemable (writable),
//            redeemable_mint, lender (writable), token_program
#pragma once

#include "mining_pool/lender.h"
#include "mining_pool/pool.h"

// A later deposit dilutes this, even below what the lender has already claimed.
static inline u64 entitlement(const Pool *pool, const Lender *lender, const Account *vault) {
    u64 repaid = add_u64(pool->total_claimed_redeemable_amount, tokens_in(vault)->amount);
    u64 deposited = lender->deposited_collateral_amount;
    return multiply_divide(repaid, deposited, pool->total_deposited_collateral_amount);
}

static Status handle_lender_claim(Call *call) {
    u64 amount;
    READ(&call->arguments, amount);

    Account *user, *destination, *pool_account, *vault, *mint, *lender_account;
    Pool *pool;
    TRY(take_signer(call, "user", &user));
    TRY(take_token_account(call, "user_redeemable", &destination));
    TRY(take_pool(call, &pool_account, &pool));
    TRY(take_token_account(call, "pool_redeemable", &vault));
    TRY(take_mint(call, "redeemable_mint", &mint));
    TRY(take_fixed(call, &LENDER, &lender_account));
    TRY(take_token_program(call));

    TRY(check_own_tokens(destination, user, &pool->redeemable_mint));
    TRY(check_writable(pool_account));
    REQUIRE_OF(pool_account, same_key(&pool->redeemable_mint, mint->key), ConstraintRaw);
    TRY(check_vault(vault, pool_account, mint->key));
    TRY(check_lender(call, lender_account, pool_account, user));

    Lender *lender = (Lender *)lender_account->data;
    REQUIRE(!pool->freeze, PoolFreezeIsTrue);
    REQUIRE(pool->claiming_enabled, PoolClaimingEnabledIsFalse);
    REQUIRE(pool->total_deposited_collateral_amount > 0, PoolTotalDepositedCollateralAmountIsZero);
    u64 claimed = add_u64(lender->claimed_redeemable_amount, amount);
    REQUIRE(claimed <= entitlement(pool, lender, vault), ParamsRedeemableAmountIsTooLarge);

    lender->claimed_redeemable_amount = claimed;
    pool->total_claimed_redeemable_amount = add_u64(pool->total_claimed_redeemable_amount, amount);
    Transfer payment = {vault, destination, pool_account, amount};
    transfer_tokens(call, &payment, &POOL_PDA(pool->bump, pool->index));
    return OK;
}
