// checkpoint: a client of the epoch says where it uploaded the model. Nothing checks the claim, it is taken
// in any state, and the last writer wins.
//
// Arguments: repo (Checkpoint)
#pragma once

#include "coordinator/accounts.h"
#include "coordinator/arguments/model.h"
#include "coordinator/rules/tick.h"

static Status handle_checkpoint(Call *call) {
    Checkpoint upload;
    read_checkpoint(&call->arguments, &upload);

    Account *user;
    Run *run;
    TRY(open_run_as_user(call, &user, &run));

    REQUIRE(is_in_epoch(&run->epoch, user->key), SignerNotAClient);  // and so on the roster too
    record_upload(&run->model.checkpoint, &upload);
    return tick_unless_halted(run);
}
