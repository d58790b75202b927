// tick: anyone advances the state machine. A tick with nothing due succeeds.
#pragma once

#include "coordinator/accounts.h"
#include "coordinator/rules/tick.h"

static Status handle_tick(Call *call) {
    Account *user;
    Run *run;
    TRY(open_run_as_user(call, &user, &run));
    return tick(run);
}
