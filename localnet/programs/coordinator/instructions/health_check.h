// health_check: anyone on the roster drops a client that the previous round's witnesses did not hear from.
// The client keeps its place in the list until the round or the epoch ends.
//
// Arguments: id (Identity), committee (Role), position (u64), index (u64)
#pragma once

#include "coordinator/accounts.h"
#include "coordinator/rules/bloom.h"
#include "coordinator/rules/committee.h"
#include "coordinator/rules/tick.h"

// A round's witnesses report on the round before, so those of round 1 are the first that can be checked.
constexpr u32 FIRST_CHECKED_HEIGHT = 2;

typedef struct {
    Identity id;
    Role role;
    u64 position;
    u64 index;
} HealthCheck;

// The index is into the current list, while the shuffle is the previous round's.
static inline bool proves_role(const Run *run, const Round *round, const HealthCheck *checked) {
    return is_client_at(&run->epoch, checked->index, &checked->id.signer)
        && checked->position == committee_position(round, checked->index)
        && checked->role == role_at(&run->config, round, checked->position);
}

static inline bool was_witnessed(const Config *config, const Round *round, const Pubkey *signer) {
    Hash item;
    SHA256(&item, BYTES_OF(*signer));
    u64 score = 0;
    for (u64 i = 0; i < round->witness_count; i++) {
        score += bloom_contains(&round->witnesses[i].participant_bloom, &item);
    }
    return score >= quorum(config, round->witness_count);
}

static Status handle_health_check(Call *call) {
    HealthCheck checked;
    READ(&call->arguments, checked.id);
    checked.role = read_variant(&call->arguments, TRAINER);
    READ(&call->arguments, checked.position);
    READ(&call->arguments, checked.index);

    Account *user;
    Run *run;
    TRY(open_run_as_client(call, &user, &run));

    REQUIRE(current_round(&run->epoch)->height >= FIRST_CHECKED_HEIGHT, CoordinatorErrorInvalidHealthCheck);

    const Round *round = previous_round(&run->epoch);
    REQUIRE(checked.index < round->clients_len, CoordinatorErrorInvalidCommitteeProof);
    TRY(check_selection(&run->config, round));
    REQUIRE(proves_role(run, round, &checked), CoordinatorErrorInvalidCommitteeProof);
    if (checked.role != TRAINER) panic("only a trainer's health can be checked");
    REQUIRE(!was_witnessed(&run->config, round, &checked.id.signer), CoordinatorErrorInvalidHealthCheck);

    EpochClient *client = &run->epoch.clients[checked.index];
    if (client->state == HEALTHY) client->state = DROPPED;
    return tick(run);
}
