// The parts of a run that its owner may replace, each optional.
#pragma once

#include "coordinator/arguments/model.h"
#include "coordinator/state/run.h"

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
    update->has_metadata = READ_OPTION(reader, update->metadata);
    update->has_config = READ_OPTION(reader, update->config);
    update->has_model = read_option(reader);
    if (update->has_model) read_model(reader, &update->model);
    update->has_progress = read_option(reader);
    if (update->has_progress) read_progress(reader, &update->progress);
}
