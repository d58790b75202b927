// update: the owner replaces parts of the run. Only the metadata may change while it trains.
//
// Arguments: options of Metadata, Config, Model and Progress
#pragma once

#include "coordinator/accounts.h"
#include "coordinator/arguments/model.h"
#include "coordinator/errors.h"
#include "coordinator/rules/phase.h"
#include "coordinator/rules/sanity.h"

typedef struct {
    bool has_metadata, has_config, has_model, has_progress;
    Metadata metadata;
    Config config;
    Model model;
    Progress progress;
} Update;

static inline void read_progress(Reader *reader, Progress *progress) {
    ZERO(*progress);
    READ(reader, progress->epoch);
    READ(reader, progress->step);
    READ(reader, progress->epoch_start_data_index);
}

static inline void read_update(Reader *reader, Update *update) {
    update->has_metadata = read_option(reader);
    if (update->has_metadata) READ(reader, update->metadata);
    update->has_config = read_option(reader);
    if (update->has_config) READ(reader, update->config);
    update->has_model = read_option(reader);
    if (update->has_model) read_model(reader, &update->model);
    update->has_progress = read_option(reader);
    if (update->has_progress) read_progress(reader, &update->progress);
}

static Status handle_update(Call *call) {
    Update update;
    read_update(&call->arguments, &update);
    TRY(check_arguments(call));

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
