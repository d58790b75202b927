// pool_extract: the authority takes collateral. The vault's balance is the only limit.
//
// Arguments: collateral_amount (u64)
// Accounts:  authority (signer), authority_collateral (writable), pool (writable),
//            pool_collateral (writable), token_program
#pragma once

#include "mining_pool/pool.h"

static Status handle_pool_extract(Call *call) {
    u64 amount;
    READ(&call->arguments, amount);

    Account *authority, *destination, *account, *vault;
    Pool *pool;
    TRY(take_signer(call, "authority", &authority));
    TRY(take_token_account(call, "authority_collateral", &destination));
    TRY(take_pool(call, &account, &pool));
    TRY(take_token_account(call, "pool_collateral", &vault));
    TRY(take_token_program(call));

    TRY(check_own_tokens(destination, authority, &pool->collateral_mint));
    TRY(check_authority(account, pool, authority));
    TRY(check_vault(vault, account, &pool->collateral_mint));

    REQUIRE(!pool->freeze, PoolFreezeIsTrue);
    pool->total_extracted_collateral_amount = add_u64(pool->total_extracted_collateral_amount, amount);
    Transfer payment = {vault, destination, account, amount};
    transfer_tokens(call, &payment, &POOL_PDA(pool->bump, pool->index));
    return OK;
}
