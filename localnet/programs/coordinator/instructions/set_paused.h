// set_paused: the owner pauses the run or resumes it. Resuming is also how a run starts.
//
// Arguments: paused (bool)
#pragma once

#include "coordinator/accounts.h"
#include "coordinator/rules/sanity.h"
#include "coordinator/rules/tick.h"

// Once training has begun, the pause waits for the round to end and for Cooldown. It cannot be taken back.
static inline Status request_pause(Run *run) {
    REQUIRE(!is_halted(run), CoordinatorErrorHalted);
    if (run->state == WAITING_FOR_MEMBERS || run->state == WARMUP) {
        pause(run);
    } else {
        run->pending_pause = true;
    }
    return OK;
}

static inline Status resume(Run *run) {
    REQUIRE(is_sane_config(&run->config), ConfigSanityCheckFailed);
    REQUIRE(is_sane_model(&run->model), ModelSanityCheckFailed);
    REQUIRE(cold_start_fits(run), ConfigSanityCheckFailed);
    REQUIRE(run->state == PAUSED || run->state == UNINITIALIZED, CoordinatorErrorCannotResume);

    if (run->state == UNINITIALIZED) run->progress.step = 1;  // whatever `update` stored
    wait_or_finish(run);
    clear_pending_joins(&run->roster);
    return tick(run);  // fails if no steps are left, which keeps the run paused
}

static Status handle_set_paused(Call *call) {
    bool paused = read_bool(&call->arguments);

    Run *run;
    TRY(open_run_as_owner(call, &run));
    advance_nonce(run);
    return paused ? request_pause(run) : resume(run);
}
