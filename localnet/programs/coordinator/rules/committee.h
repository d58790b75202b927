// A round's roles and its witnesses: two independent shuffles of the epoch's clients, from the round's seed.
#pragma once

#include "coordinator/errors.h"
#include "coordinator/rules/shuffle.h"
#include "coordinator/state/run.h"

typedef enum : u8 { TIE_BREAKER, VERIFIER, TRAINER } Role;

static inline Status check_selection(const Config *config, const Round *round) {
    bool is_possible = round->tie_breaker_tasks <= round->clients_len
                    && config->witness_nodes <= round->clients_len
                    && config->verification_percent <= 100;
    REQUIRE(is_possible, CoordinatorErrorInvalidCommitteeSelection);
    return OK;
}

[[gnu::noinline]] static u64 salted_position(const Round *round, u64 index, const Slice *salt) {
    Hash round_seed, seed;
    SHA256(&round_seed, BYTES_OF(round->random_seed));
    SHA256(&seed, BYTES_OF(round_seed), *salt);
    return shuffled_position(index, round->clients_len, &seed);
}

static inline u64 committee_position(const Round *round, u64 index) {
    return salted_position(round, index, &TEXT("committee"));
}

static inline u64 witness_position(const Round *round, u64 index) {
    return salted_position(round, index, &TEXT("witness"));
}

static inline Role role_at(const Config *config, const Round *round, u64 position) {
    u64 tie_breakers = round->tie_breaker_tasks;
    u64 verifiers = (round->clients_len - tie_breakers) * config->verification_percent / 100;
    if (position < tie_breakers) return TIE_BREAKER;
    return position < tie_breakers + verifiers ? VERIFIER : TRAINER;
}

static inline bool is_elected(const Config *config, u64 position) {
    return position < (config->witness_nodes != 0 ? config->witness_nodes : MAX_WITNESSES);
}
