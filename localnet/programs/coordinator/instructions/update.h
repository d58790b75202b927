// update: the owner replaces parts of the run. Only the metadata may change while it trains.
//
// Arguments: options of Metadata, Config, Model and Progress
#pragma once

#include "coordinator/accounts.h"
#include "coordinator/arguments/update.h"
#include "coordinator/rules/sanity.h"

static Status handle_update(Call *call) {
    Update update;
    read_update(&call->arguments, &update);

    Run *run;
    TRY(open_run_as_owner(call, &run));
    advance_nonce(run);

    bool changes_training = update.has_config || update.has_model || update.has_progress;
    REQUIRE(run->state != FINISHED, UpdateConfigFinished);
    REQUIRE(is_halted(run) || !changes_training, UpdateConfigNotHalted);

    if (update.has_metadata) COPY(run->metadata, update.metadata);
    if (update.has_config) {
        REQUIRE(is_sane_config(&update.config), ConfigSanityCheckFailed);
        COPY(run->config, update.config);
    }
    if (update.has_model) {
        REQUIRE(is_sane_model(&update.model), ModelSanityCheckFailed);
        COPY(run->model, update.model);
    }
    if (update.has_config || update.has_model) REQUIRE(cold_start_fits(run), ConfigSanityCheckFailed);
    if (update.has_progress) {
        REQUIRE(update.progress.step > 0, ModelSanityCheckFailed);  // the error that Psyche gives here
        COPY(run->progress, update.progress);
    }
    return OK;
}
