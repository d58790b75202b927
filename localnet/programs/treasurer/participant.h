// The Participant account: what one user has claimed from one run. It is edited in place.
#pragma once

#include "runtime/prelude.h"

static const AccountType PARTICIPANT = {&TREASURER_ID, DISCRIMINATOR(0x208e6c4ff7b33606)};

constexpr u32 PARTICIPANT_SIZE = 32;  // the struct, then zeros

typedef struct [[gnu::packed]] {
    u64 discriminator;
    u8 bump;
    u64 claimed_collateral_amount;
    u64 claimed_earned_points;
} Participant;

ASSERT_SIZE(Participant, 25);

#define PARTICIPANT_PDA(bump, run, user) \
    PDA(&(bump), TEXT("Participant"), BYTES_OF(*(run)->key), BYTES_OF(*(user)->key))

static inline Status take_participant(Call *call, Account **account, Participant **participant) {
    TRY(take_fixed(call, "participant", &PARTICIPANT, sizeof(Participant), account));
    *participant = (Participant *)(*account)->data;
    return OK;
}
