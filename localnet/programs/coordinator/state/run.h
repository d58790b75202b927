// The coordinator account, which is edited in place: it is 29 times the size of a stack frame.
//
// Every byte that holds no value stays zero: padding, the rest of a union, an absent option and the slots
// past a list's length. So equal states are equal bytes.
#pragma once

#include "coordinator/state/model.h"

static const AccountType COORDINATOR_ACCOUNT = {&COORDINATOR_ID, DISCRIMINATOR(0xef21b1372c9b562b)};

constexpr u64 ACCOUNT_VERSION = 1;
constexpr u64 MAX_CLIENTS = 256;
constexpr u64 MAX_WITNESSES = 32;
constexpr u32 STORED_ROUNDS = 4;

// One byte, true unless zero. Unlike a bool, any value decodes.
typedef u8 Flag;

typedef enum : u8 {
    UNINITIALIZED,
    WAITING_FOR_MEMBERS,
    WARMUP,
    ROUND_TRAIN,
    ROUND_WITNESS,
    COOLDOWN,
    FINISHED,
    PAUSED,
} RunState;

typedef enum : u8 { HEALTHY, DROPPED, WITHDRAWN, EJECTED } ClientState;

typedef struct {
    char name[64];
    char description[280];
    u64 num_parameters;
    u64 vocab_size;
} Metadata;

// Times are in seconds.
typedef struct {
    u64 warmup_time;
    u64 cooldown_time;
    u64 max_round_train_time;
    u64 round_witness_time;
    u64 global_batch_size_warmup_tokens;
    u64 epoch_time;
    u32 total_steps;
    u16 init_min_clients;
    u16 min_clients;
    u16 witness_nodes;  // 0 elects everyone, up to MAX_WITNESSES
    u16 global_batch_size_start;
    u16 global_batch_size_end;
    u8 verification_percent;
    u8 waiting_for_members_extra_time;
} Config;

typedef struct {
    u16 epoch;
    u32 step;
    u64 epoch_start_data_index;
} Progress;

// Clients are told apart by `signer` alone.
typedef struct {
    Pubkey signer;
    Pubkey p2p_identity;
} Identity;

typedef struct {
    u64 keys[8];
    u64 bits[16];
} Bloom;

typedef struct {
    struct {
        u64 position;
        u64 index;
        Flag witness;
    } proof;
    Bloom participant_bloom;
    Bloom broadcast_bloom;
    Hash broadcast_merkle;
} Witness;

typedef struct {
    Witness witnesses[MAX_WITNESSES];
    u64 witness_count;
    u64 data_index;
    u64 random_seed;
    u32 height;
    u16 clients_len;
    u16 tie_breaker_tasks;
} Round;

typedef struct {
    Identity id;
    ClientState state;
    u32 exited_height;
} EpochClient;

// `clients` is always in roster order, so one pass over both lists pairs them up.
typedef struct {
    Round rounds[STORED_ROUNDS];  // a ring
    EpochClient clients[MAX_CLIENTS];
    u64 client_count;
    EpochClient exited_clients[MAX_CLIENTS];
    u64 exited_count;
    u32 rounds_head;
    u32 start_step;
    u32 last_step;  // 0 until the epoch's time is up
    u64 start_timestamp;
    Flag first_round;
    Flag cold_start_epoch;
} Epoch;

typedef struct {
    Identity id;
    u64 unused;
    u64 earned;
    u64 slashed;
    u64 active;  // the roster's `next_active` when this client last joined
} RosterClient;

typedef struct {
    u64 earning_rate_total_shared;
    u64 slashing_rate_per_client;
} EpochRates;

// Everyone who has ever joined. It never shrinks.
typedef struct {
    RosterClient clients[MAX_CLIENTS];
    u64 client_count;
    u64 next_active;  // adding 1 clears every pending join
    EpochRates current_epoch_rates;
    EpochRates future_epoch_rates;
} Roster;

typedef struct {
    u64 discriminator;
    u64 version;
    Metadata metadata;
    char run_id[32];
    RunState state;
    Model model;
    Config config;
    Progress progress;
    Epoch epoch;
    u64 state_start_timestamp;
    Flag pending_pause;
    Roster roster;
    Flag is_warmup_first_tick;
    Flag is_training_first_tick;
    char client_version[96];
    u64 nonce;  // counts changes, so that subscribers can drop stale updates
} Run;

ASSERT_SIZE(Metadata, 360);
ASSERT_SIZE(Config, 64);
ASSERT_OFFSET(Config, waiting_for_members_extra_time, 63);
ASSERT_SIZE(Progress, 16);
ASSERT_SIZE(Identity, 64);
ASSERT_SIZE(Bloom, 192);
ASSERT_SIZE(Witness, 440);
ASSERT_OFFSET(Witness, participant_bloom, 24);
ASSERT_SIZE(Round, 14112);
ASSERT_SIZE(EpochClient, 72);
ASSERT_SIZE(RosterClient, 96);
ASSERT_SIZE(Run, 119160);
ASSERT_OFFSET(Run, state, 408);
ASSERT_OFFSET(Run, model, 416);
ASSERT_OFFSET(Run, config, 968);
ASSERT_OFFSET(Run, progress, 1032);
ASSERT_OFFSET(Run, epoch.rounds, 1048);
ASSERT_OFFSET(Run, epoch.clients, 57496);
ASSERT_OFFSET(Run, epoch.exited_clients, 75936);
ASSERT_OFFSET(Run, epoch.rounds_head, 94376);
ASSERT_OFFSET(Run, epoch.start_timestamp, 94392);
ASSERT_OFFSET(Run, state_start_timestamp, 94408);
ASSERT_OFFSET(Run, roster, 94424);
ASSERT_OFFSET(Run, is_warmup_first_tick, 119048);
ASSERT_OFFSET(Run, client_version, 119050);
ASSERT_OFFSET(Run, nonce, 119152);

// Null if the signer has never joined.
static inline RosterClient *find_in_roster(Roster *roster, const Pubkey *signer) {
    for (u64 i = 0; i < roster->client_count; i++) {
        if (same_key(&roster->clients[i].id.signer, signer)) return &roster->clients[i];
    }
    return nullptr;
}
