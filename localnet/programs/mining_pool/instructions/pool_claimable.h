// pool_claimable: names the token that rewards are paid in, for good. It does not create their vault.
//
// Accounts: authority (signer), pool (writable), redeemable_mint
#pragma once

#include "mining_pool/pool.h"

static Status handle_pool_claimable(Call *call) {
    Account *authority, *account, *mint;
    Pool *pool;
    TRY(take_signer(call, "authority", &authority));
    TRY(take_pool(call, &account, &pool));
    TRY(take_mint(call, "redeemable_mint", &mint));

    TRY(check_authority(account, pool, authority));

    REQUIRE(!pool->freeze, PoolFreezeIsTrue);
    REQUIRE(!pool->claiming_enabled, PoolClaimingEnabledIsTrue);
    pool->claiming_enabled = true;
    COPY(pool->redeemable_mint, *mint->key);
    pool->total_claimed_redeemable_amount = 0;
    return OK;
}
