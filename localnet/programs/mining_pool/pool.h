// The Pool account, which is edited in place. It owns two vaults: one of collateral, and one of rewards.
#pragma once

#include "mining_pool/errors.h"
#include "runtime/prelude.h"

typedef struct [[gnu::packed]] {
    u16 length;
    u8 bytes[400];
} PoolMetadata;

typedef struct [[gnu::packed]] {
    u64 discriminator;
    u8 bump;
    u64 index;
    Pubkey authority;
    Pubkey collateral_mint;
    u64 max_deposit_collateral_amount;
    u64 total_deposited_collateral_amount;  // never falls, even when collateral is extracted
    u64 total_extracted_collateral_amount;
    u8 claiming_enabled;
    Pubkey redeemable_mint;
    u64 total_claimed_redeemable_amount;
    u8 freeze;
    PoolMetadata metadata;
} Pool;

ASSERT_SIZE(Pool, 549);
ASSERT_OFFSET(Pool, claiming_enabled, 105);
ASSERT_OFFSET(Pool, metadata, 147);

static const FixedType POOL = {"pool", {&MINING_POOL_ID, DISCRIMINATOR(0xf19a6d0411b16dbc)}, sizeof(Pool)};

#define POOL_PDA(bump, index) PDA(&(bump), TEXT("Pool"), BYTES_OF(index))

static inline Status take_pool(Call *call, Account **account, Pool **pool) {
    TRY(take_fixed(call, &POOL, account));
    *pool = (Pool *)(*account)->data;
    bool has_valid_flags = (*pool)->claiming_enabled <= true && (*pool)->freeze <= true;
    REQUIRE_OF(*account, has_valid_flags, AccountDidNotDeserialize);
    return OK;
}

// The pool must be writable too.
static inline Status check_authority(const Account *account, const Pool *pool, const Account *signer) {
    TRY(check_writable(account));
    REQUIRE_OF(account, same_key(&pool->authority, signer->key), ConstraintRaw);
    return OK;
}

static inline Status set_metadata(Pool *pool, const PoolMetadata *metadata) {
    REQUIRE(metadata->length <= sizeof metadata->bytes, ParamsMetadataLengthIsTooLarge);
    COPY(pool->metadata, *metadata);
    return OK;
}
