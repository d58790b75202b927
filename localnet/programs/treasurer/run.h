// The treasurer's Run account, which is edited in place. It owns the vault, and the coordinator knows it as
// the run's main authority.
#pragma once

#include "runtime/prelude.h"

// `Run` in the IDL. Here that name is the coordinator's.
typedef struct [[gnu::packed]] {
    u64 discriminator;
    u8 bump;
    u64 index;
    Pubkey main_authority;
    Pubkey join_authority;
    Pubkey coordinator_account;
    Pubkey coordinator_instance;
    Pubkey collateral_mint;
    u64 total_claimed_collateral_amount;
    u64 total_claimed_earned_points;
} PaidRun;

ASSERT_SIZE(PaidRun, 193);
ASSERT_OFFSET(PaidRun, coordinator_account, 81);

static const FixedType PAID_RUN = {
    "run", {&TREASURER_ID, DISCRIMINATOR(0xc7369b56eb73f6bd)}, sizeof(PaidRun)};

#define RUN_PDA(bump, index) PDA(&(bump), TEXT("Run"), BYTES_OF(index))
