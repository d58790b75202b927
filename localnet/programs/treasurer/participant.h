// The Participant account: what one user has claimed from one run. It is edited in place.
#pragma once

#include "runtime/prelude.h"

typedef struct [[gnu::packed]] {
    u64 discriminator;
    u8 bump;
    u64 claimed_collateral_amount;
    u64 claimed_earned_points;
} Participant;

ASSERT_SIZE(Participant, 25);

static const FixedType PARTICIPANT = {
    "participant", {&TREASURER_ID, DISCRIMINATOR(0x208e6c4ff7b33606)}, sizeof(Participant)};

#define PARTICIPANT_PDA(bump, run, user) \
    PDA(&(bump), TEXT("Participant"), BYTES_OF(*(run)->key), BYTES_OF(*(user)->key))
