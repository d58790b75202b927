// The treasurer's Run account, which is edited in place. It owns the vault, and the coordinator knows it as
// the run's main authority.
#pragma once

#include "runtime/prelude.h"

static const AccountType PAID_RUN = {&TREASURER_ID, DISCRIMINATOR(0xc7369b56eb73f6bd)};

constexpr u32 PAID_RUN_SIZE = 200;  // the struct, then zeros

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

#define RUN_PDA(bump, index) PDA(&(bump), TEXT("Run"), BYTES_OF(index))

static inline Status take_run(Call *call, Account **account, PaidRun **run) {
    TRY(take_fixed(call, "run", &PAID_RUN, sizeof(PaidRun), account));
    *run = (PaidRun *)(*account)->data;
    return OK;
}
