// The witnesses stored in a round, and how many are enough.
#pragma once

#include "coordinator/errors.h"
#include "coordinator/rules/clients.h"

// With `witness_nodes` at 0 this comes from those who arrived, so a lone witness is a quorum.
static inline u64 quorum(const Config *config, u64 arrived) {
    u64 witnesses = config->witness_nodes != 0 ? config->witness_nodes : arrived;
    if (witnesses == 0) panic("a round without witnesses has no quorum");
    return witnesses <= 2 ? witnesses : 2 * witnesses / 3;
}

static inline bool has_every_witness(Run *run) {
    u64 expected = run->config.witness_nodes;
    if (expected == 0) expected = min(run->epoch.client_count, MAX_WITNESSES);
    return current_round(&run->epoch)->witness_count == expected;
}

// A stored witness is known only by the index that it claims, and in Warmup nothing checks that claim.
[[gnu::noinline]] static Status add_witness(Epoch *epoch, const Pubkey *signer, const Witness *witness) {
    Round *round = current_round(epoch);
    for (u64 i = 0; i < round->witness_count; i++) {
        u64 index = round->witnesses[i].proof.index;
        if (index >= epoch->client_count) panic("a stored witness names no client of this epoch");
        REQUIRE(!is_client_at(epoch, index, signer), CoordinatorErrorDuplicateWitness);
    }
    REQUIRE(round->witness_count < MAX_WITNESSES, CoordinatorErrorWitnessesFull);
    COPY(round->witnesses[round->witness_count++], *witness);
    return OK;
}
