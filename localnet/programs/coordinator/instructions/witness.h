// witness: an elected client says whom it heard from. The last one expected cuts the round's training short.
//
// Arguments: Witness, and metadata for observers
#pragma once

#include "coordinator/accounts.h"
#include "coordinator/arguments/witness.h"
#include "coordinator/rules/committee.h"
#include "coordinator/rules/tick.h"

// A proof names no round, so a late one passes if it happens to fit. The client's state is not checked.
static inline bool proves_election(Run *run, const Pubkey *signer, const Witness *witness) {
    return is_client_at(&run->epoch, witness->proof.index, signer)
        && witness->proof.position == witness_position(current_round(&run->epoch), witness->proof.index)
        && is_elected(&run->config, witness->proof.position)
        && witness->proof.witness == 1;
}

static Status handle_witness(Call *call) {
    Witness witness;
    read_witness(&call->arguments, &witness);
    skip_witness_metadata(&call->arguments);

    Account *user;
    Run *run;
    TRY(open_run_as_client(call, &user, &run));

    REQUIRE(run->state == ROUND_TRAIN || run->state == ROUND_WITNESS, CoordinatorErrorInvalidRunState);
    TRY(check_selection(&run->config, current_round(&run->epoch)));
    REQUIRE(proves_election(run, user->key, &witness), CoordinatorErrorInvalidWitness);

    TRY(add_witness(&run->epoch, user->key, &witness));
    if (run->state == ROUND_TRAIN && has_every_witness(run)) enter(run, ROUND_WITNESS);
    return tick(run);
}
