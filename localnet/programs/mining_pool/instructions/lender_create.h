// lender_create: opens a user's record in a pool, even a frozen one. Its rent is never returned.
//
// Accounts: payer (signer, writable), user (signer), pool, lender (writable), system_program
#pragma once

#include "mining_pool/lender.h"
#include "mining_pool/pool.h"

static Status handle_lender_create(Call *call) {
    Account *payer, *user, *pool_account, *account;
    Pool *pool;
    TRY(take_signer(call, "payer", &payer));
    TRY(take_signer(call, "user", &user));
    TRY(take_pool(call, &pool_account, &pool));
    TRY(take_account(call, "lender", &account));
    TRY(take_system_program(call));

    u8 bump;
    return create_fixed(call, payer, account, &LENDER, &LENDER_PDA(bump, pool_account, user));
}
