// set_future_epoch_rates: the owner sets the rates that hold from the next Warmup on.
//
// Arguments: earning rate (option of u64), slashing rate (option of u64)
#pragma once

#include "coordinator/accounts.h"

static Status handle_set_future_epoch_rates(Call *call) {
    u64 earning, slashing;
    bool has_earning = READ_OPTION(&call->arguments, earning);
    bool has_slashing = READ_OPTION(&call->arguments, slashing);

    Run *run;
    TRY(open_run_as_owner(call, &run));
    advance_nonce(run);

    if (has_earning) run->roster.future_epoch_rates.earning_rate_total_shared = earning;
    if (has_slashing) run->roster.future_epoch_rates.slashing_rate_per_client = slashing;
    return OK;
}
