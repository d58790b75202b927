// A model, from Borsh into the account's layout. Whatever a variant does not use is left zero.
#pragma once

#include "coordinator/state/model.h"

static inline void read_optional_f32(Reader *reader, OptionalF32 *option) {
    option->is_present = read_option(reader);
    if (option->is_present) option->value = read_f32(reader);
}

static inline void read_checkpoint(Reader *reader, Checkpoint *checkpoint) {
    ZERO(*checkpoint);
    checkpoint->kind = read_variant(reader, CHECKPOINT_P2P_GCS);
    if (checkpoint->kind == CHECKPOINT_EPHEMERAL) return;
    READ(reader, checkpoint->repo.name);
    checkpoint->repo.has_detail = READ_OPTION(reader, checkpoint->repo.detail);
}

static inline void read_http_data(Reader *reader, HttpData *http) {
    http->kind = read_variant(reader, HTTP_GCP);
    switch (http->kind) {
    case HTTP_SINGLE_URL:
        READ(reader, http->url);
        break;
    case HTTP_NUMBERED_FILES:
        READ(reader, http->numbered.url_template);
        READ(reader, http->numbered.start_index);
        READ(reader, http->numbered.n_left_pad_zeros);
        READ(reader, http->numbered.num_files);
        break;
    case HTTP_GCP:
        READ(reader, http->gcp.bucket_name);
        READ(reader, http->gcp.filter_directory);
        break;
    }
    http->token_size = read_variant(reader, TOKEN_FOUR_BYTES);
    http->shuffle = read_variant(reader, SHUFFLE_SEEDED);
    if (http->shuffle == SHUFFLE_SEEDED) READ(reader, http->shuffle_seed);
}

static inline void read_data_location(Reader *reader, DataLocation *location) {
    location->kind = read_variant(reader, DATA_PREPROCESSED);
    switch (location->kind) {
    case DATA_DUMMY:
        break;
    case DATA_SERVER:
        READ(reader, location->server);
        break;
    case DATA_HTTP:
        read_http_data(reader, &location->http);
        break;
    case DATA_LOCAL:
    case DATA_WEIGHTED_HTTP:
    case DATA_PREPROCESSED:
        READ(reader, location->path);
        break;
    }
}

static inline void read_schedule(Reader *reader, Schedule *schedule) {
    schedule->kind = read_variant(reader, LR_WARMUP_STABLE_DECAY);
    schedule->base_lr = read_f64(reader);
    schedule->warmup_init_lr = read_f64(reader);
    switch (schedule->kind) {
    case LR_CONSTANT:
        READ(reader, schedule->constant.warmup_steps);
        break;
    case LR_LINEAR:
    case LR_COSINE:
        schedule->decay.final_lr = read_f64(reader);
        READ(reader, schedule->decay.warmup_steps);
        READ(reader, schedule->decay.total_steps);
        break;
    case LR_WARMUP_STABLE_DECAY:
        schedule->phased.cosine_decay_final_lr = read_f64(reader);
        schedule->phased.linear_decay_final_lr = read_f64(reader);
        READ(reader, schedule->phased.warmup_steps);
        READ(reader, schedule->phased.stable_steps);
        READ(reader, schedule->phased.cosine_decay_steps);
        READ(reader, schedule->phased.linear_decay_steps);
        break;
    }
}

static inline void read_optimizer(Reader *reader, Optimizer *optimizer) {
    optimizer->kind = read_variant(reader, OPTIMIZER_DISTRO);
    switch (optimizer->kind) {
    case OPTIMIZER_DUMMY:
        break;
    case OPTIMIZER_ADAMW:
        optimizer->adamw.betas[0] = read_f32(reader);
        optimizer->adamw.betas[1] = read_f32(reader);
        optimizer->adamw.weight_decay = read_f32(reader);
        optimizer->adamw.eps = read_f32(reader);
        read_optional_f32(reader, &optimizer->adamw.clip_grad_norm);
        break;
    case OPTIMIZER_DISTRO:
        read_optional_f32(reader, &optimizer->distro.clip_grad_norm);
        read_optional_f32(reader, &optimizer->distro.weight_decay);
        optimizer->distro.compression_decay = read_f32(reader);
        READ(reader, optimizer->distro.compression_topk);
        READ(reader, optimizer->distro.compression_chunk);
        optimizer->distro.quantize_1bit = read_bool(reader);
        break;
    }
}

static inline void read_model(Reader *reader, Model *model) {
    ZERO(*model);
    model->kind = read_variant(reader, MODEL_LLM);
    READ(reader, model->max_seq_len);
    READ(reader, model->cold_start_warmup_steps);
    model->architecture = read_variant(reader, TORCHTITAN);
    read_checkpoint(reader, &model->checkpoint);
    model->data_type = read_variant(reader, FINETUNING);
    read_data_location(reader, &model->data_location);
    read_schedule(reader, &model->lr_schedule);
    read_optimizer(reader, &model->optimizer);
}
