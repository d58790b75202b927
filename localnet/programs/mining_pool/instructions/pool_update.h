// pool_update: stores each value given, even while frozen. The cap may go below what is already deposited.
//
// Arguments: options of max_deposit_collateral_amount (u64), freeze (bool) and metadata (PoolMetadata)
// Accounts:  authority (signer), pool (writable)
#pragma once

#include "mining_pool/pool.h"

static Status handle_pool_update(Call *call) {
    u64 cap;
    PoolMetadata metadata;
    bool has_cap = READ_OPTION(&call->arguments, cap);
    bool has_freeze = read_option(&call->arguments);
    bool freeze = has_freeze && read_bool(&call->arguments);
    bool has_metadata = READ_OPTION(&call->arguments, metadata);

    Account *authority, *account;
    Pool *pool;
    TRY(take_signer(call, "authority", &authority));
    TRY(take_pool(call, &account, &pool));

    TRY(check_authority(account, pool, authority));

    if (has_cap) {
        log_number("max_deposit_collateral_amount: ", cap);
        pool->max_deposit_collateral_amount = cap;
    }
    if (has_freeze) {
        LOG("freeze: ", freeze ? "true" : "false");
        pool->freeze = freeze;
    }
    return has_metadata ? set_metadata(pool, &metadata) : OK;
}
