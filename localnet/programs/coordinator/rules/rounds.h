// The epoch's ring of rounds.
#pragma once

#include "coordinator/rules/batch_size.h"
#include "coordinator/rules/phase.h"

static inline Round *current_round(Epoch *epoch) { return &epoch->rounds[epoch->rounds_head]; }

// Meaningless in an epoch's first round.
static inline Round *previous_round(Epoch *epoch) {
    return &epoch->rounds[(epoch->rounds_head + STORED_ROUNDS - 1) % STORED_ROUNDS];
}

// The first sample after the current round's batch.
static inline u64 next_data_index(Run *run) {
    const Round *round = current_round(&run->epoch);
    return add_u64(round->data_index, batch_size(run, round));
}

// Anyone can predict this, and whoever ticks can choose among slots.
static inline u64 seed_from_clock(void) {
    Clock clock;
    Hash hash;
    sol_get_clock_sysvar(&clock);
    SHA256(&hash, BYTES_OF(clock.unix_timestamp), BYTES_OF(clock.slot));
    return leading_u64(&hash);
}

[[gnu::noinline]] static void begin_round(Run *run) {
    Epoch *epoch = &run->epoch;
    u32 head = 0, height = 0;
    u64 data_index = run->progress.epoch_start_data_index;
    if (!epoch->first_round) {
        head = (epoch->rounds_head + 1) % STORED_ROUNDS;
        height = add_u32(current_round(epoch)->height, 1);
        data_index = next_data_index(run);
    }

    epoch->rounds_head = head;
    Round *round = current_round(epoch);
    ZERO(*round);
    round->height = height;
    round->data_index = data_index;
    round->clients_len = (u16)epoch->client_count;
    round->random_seed = seed_from_clock();
    enter(run, ROUND_TRAIN);
}
