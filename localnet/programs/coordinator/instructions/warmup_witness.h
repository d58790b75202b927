// warmup_witness: a client says that everyone is ready. Enough of these end Warmup early.
// As in Psyche, the proof is not checked, and the sender need only be on the roster.
//
// Arguments: Witness
#pragma once

#include "coordinator/accounts.h"
#include "coordinator/arguments/witness.h"
#include "coordinator/rules/tick.h"

static Status handle_warmup_witness(Call *call) {
    Witness witness;
    read_witness(&call->arguments, &witness);

    Account *user;
    Run *run;
    TRY(open_run_as_client(call, &user, &run));

    if (run->state == ROUND_TRAIN) return tick(run);  // arriving just after Warmup is not an error
    REQUIRE(run->state == WARMUP, CoordinatorErrorInvalidRunState);

    TRY(add_witness(&run->epoch, user->key, &witness));
    if (has_every_witness(run)) begin_round(run);
    return tick(run);
}
