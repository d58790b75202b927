// What a run's configuration and model must satisfy to be stored, and for the run to start.
#pragma once

#include "coordinator/state/run.h"

static inline bool is_sane_config(const Config *config) {
    return config->warmup_time < config->epoch_time
        && config->max_round_train_time > 0
        && config->max_round_train_time < config->epoch_time
        && config->round_witness_time > 0
        && config->cooldown_time > 0
        && config->waiting_for_members_extra_time > 0
        && config->total_steps > 0
        && config->min_clients > 0
        && config->min_clients <= config->init_min_clients
        && config->init_min_clients <= MAX_CLIENTS
        && config->global_batch_size_start > 0
        && config->global_batch_size_start <= config->global_batch_size_end
        && config->witness_nodes <= min(config->min_clients, MAX_WITNESSES);
}

static inline bool has_text(const char *text) { return text[0] != '\0'; }

static inline bool is_sane_checkpoint(const Checkpoint *checkpoint) {
    if (checkpoint->kind == CHECKPOINT_EPHEMERAL) return false;
    return checkpoint->kind == CHECKPOINT_DUMMY || has_text(checkpoint->repo.name);
}

static inline bool is_sane_http_data(const HttpData *http) {
    switch (http->kind) {
    case HTTP_SINGLE_URL:
        return has_text(http->url);
    case HTTP_NUMBERED_FILES:
        return has_text(http->numbered.url_template) && http->numbered.num_files > 0;
    case HTTP_GCP:
        return has_text(http->gcp.bucket_name);
    }
    return false;
}

static inline bool is_sane_data_location(const DataLocation *location) {
    switch (location->kind) {
    case DATA_DUMMY:
    case DATA_LOCAL:
        return true;
    case DATA_SERVER:
        return has_text(location->server);
    case DATA_HTTP:
        return is_sane_http_data(&location->http);
    case DATA_WEIGHTED_HTTP:
    case DATA_PREPROCESSED:
        return has_text(location->path);
    }
    return false;
}

static inline bool is_sane_model(const Model *model) {
    return model->max_seq_len > 0
        && model->optimizer.kind != OPTIMIZER_DUMMY
        && is_sane_checkpoint(&model->checkpoint)
        && is_sane_data_location(&model->data_location);
}

// The learning rate's ramp after a pause must fit in one epoch. With no configuration stored, this aborts.
static inline bool cold_start_fits(const Run *run) {
    if (run->model.cold_start_warmup_steps == 0) return true;
    u64 training_time = subtract(run->config.epoch_time, run->config.warmup_time);
    return run->model.cold_start_warmup_steps <= divide(training_time, run->config.max_round_train_time);
}
