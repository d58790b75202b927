// What a run trains, as the coordinator account holds it. The program stores most of this without reading it.
#pragma once

#include "runtime/prelude.h"

typedef struct {
    u32 is_present;
    f32 value;
} OptionalF32;

// A Hugging Face repo and revision, or a Cloud Storage bucket and prefix. Borsh has the name first; Rust's
// compiler put it last in memory.
typedef struct {
    bool has_detail;
    char detail[64];
    char name[64];
} Repo;

typedef struct {
    enum : u32 {
        CHECKPOINT_EPHEMERAL,
        CHECKPOINT_DUMMY,
        CHECKPOINT_HUB,
        CHECKPOINT_P2P,
        CHECKPOINT_GCS,
        CHECKPOINT_P2P_GCS,
    } kind;
    Repo repo;  // for all but CHECKPOINT_EPHEMERAL
} Checkpoint;

typedef struct {
    enum : u32 { HTTP_SINGLE_URL, HTTP_NUMBERED_FILES, HTTP_GCP } kind;
    union {
        char url[192];
        struct {
            char url_template[64];
            u32 start_index;
            u8 n_left_pad_zeros;
            u32 num_files;
        } numbered;
        struct {
            char bucket_name[64];
            char filter_directory[192];
        } gcp;
    };
    enum : u32 { TOKEN_TWO_BYTES, TOKEN_FOUR_BYTES } token_size;
    enum : u32 { SHUFFLE_NONE, SHUFFLE_SEEDED } shuffle;
    u8 shuffle_seed[32];
} HttpData;

typedef struct {
    enum : u32 { DATA_DUMMY, DATA_SERVER, DATA_LOCAL, DATA_HTTP, DATA_WEIGHTED_HTTP, DATA_PREPROCESSED } kind;
    union {
        char server[64];
        char path[192];  // for DATA_LOCAL, DATA_WEIGHTED_HTTP and DATA_PREPROCESSED
        HttpData http;
    };
} DataLocation;

typedef struct {
    enum : u32 { LR_CONSTANT, LR_LINEAR, LR_COSINE, LR_WARMUP_STABLE_DECAY } kind;
    f64 base_lr;
    f64 warmup_init_lr;
    union {
        struct {
            u32 warmup_steps;
        } constant;
        struct {
            f64 final_lr;
            u32 warmup_steps;
            u32 total_steps;
        } decay;  // for LR_LINEAR and LR_COSINE
        struct {
            f64 cosine_decay_final_lr;
            f64 linear_decay_final_lr;
            u32 warmup_steps;
            u32 stable_steps;
            u32 cosine_decay_steps;
            u32 linear_decay_steps;
        } phased;
    };
} Schedule;

typedef struct {
    enum : u32 { OPTIMIZER_DUMMY, OPTIMIZER_ADAMW, OPTIMIZER_DISTRO } kind;
    union {
        struct {
            f32 betas[2];
            f32 weight_decay;
            f32 eps;
            OptionalF32 clip_grad_norm;
        } adamw;
        struct {
            OptionalF32 clip_grad_norm;
            OptionalF32 weight_decay;
            f32 compression_decay;
            u16 compression_topk;
            u16 compression_chunk;
            bool quantize_1bit;
        } distro;
    };
} Optimizer;

typedef struct {
    enum : u32 { MODEL_LLM } kind;
    alignas(8) u32 max_seq_len;
    u32 cold_start_warmup_steps;
    enum : u32 { HF_LLAMA, HF_DEEPSEEK, HF_AUTO, TORCHTITAN } architecture;
    Checkpoint checkpoint;
    enum : u32 { PRETRAINING, FINETUNING } data_type;
    DataLocation data_location;
    Schedule lr_schedule;
    Optimizer optimizer;
} Model;

ASSERT_SIZE(Repo, 129);
ASSERT_SIZE(Checkpoint, 136);
ASSERT_OFFSET(Checkpoint, repo.name, 69);
ASSERT_SIZE(HttpData, 300);
ASSERT_OFFSET(HttpData, numbered.num_files, 76);
ASSERT_OFFSET(HttpData, token_size, 260);
ASSERT_SIZE(DataLocation, 304);
ASSERT_SIZE(Schedule, 56);
ASSERT_OFFSET(Schedule, phased.warmup_steps, 40);
ASSERT_SIZE(Optimizer, 32);
ASSERT_OFFSET(Optimizer, adamw.clip_grad_norm, 20);
ASSERT_OFFSET(Optimizer, distro.quantize_1bit, 28);
ASSERT_SIZE(Model, 552);
ASSERT_OFFSET(Model, max_seq_len, 8);
ASSERT_OFFSET(Model, checkpoint, 20);
ASSERT_OFFSET(Model, data_location, 160);
ASSERT_OFFSET(Model, lr_schedule, 464);
