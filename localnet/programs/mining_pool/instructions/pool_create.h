// pool_create: takes any unused index, and makes the collateral vault. The cap on deposits starts at 0.
//
// Arguments: index (u64), metadata (PoolMetadata)
// Accounts:  payer (signer, writable), authority (signer), pool (writable), pool_collateral (writable),
//            collateral_mint, associated_token_program, token_program, system_program
#pragma once

#include "mining_pool/pool.h"

static Status handle_pool_create(Call *call) {
    u64 index;
    PoolMetadata metadata;
    READ(&call->arguments, index);
    READ(&call->arguments, metadata);

    Account *payer, *authority, *account, *vault, *mint;
    TRY(take_signer(call, "payer", &payer));
    TRY(take_signer(call, "authority", &authority));
    TRY(take_account(call, "pool", &account));
    TRY(take_account(call, "pool_collateral", &vault));
    TRY(take_mint(call, "collateral_mint", &mint));
    TRY(take_associated_token_program(call));
    TRY(take_token_program(call));
    TRY(take_system_program(call));

    u8 bump;
    TRY(create_fixed(call, payer, account, &POOL, &POOL_PDA(bump, index)));
    TRY(create_vault(call, payer, vault, account, mint));

    Pool *pool = (Pool *)account->data;
    pool->index = index;
    COPY(pool->authority, *authority->key);
    COPY(pool->collateral_mint, *mint->key);
    return set_metadata(pool, &metadata);
}
