// The state machine. Time has an effect only through a tick, which makes at most one transition:
//
//   WAITING_FOR_MEMBERS -> WARMUP -> ROUND_TRAIN <-> ROUND_WITNESS -> COOLDOWN
//   COOLDOWN -> WAITING_FOR_MEMBERS, PAUSED or FINISHED
#pragma once

#include "coordinator/rules/epochs.h"
#include "coordinator/rules/witnesses.h"

// A result is applied two rounds after it is trained, so an epoch ends with two rounds that train nothing.
constexpr u32 DRAINING_ROUNDS = 2;

static inline bool can_begin_epoch(const Run *run) {
    return count_pending(&run->roster) >= run->config.init_min_clients
        && state_has_lasted(run, run->config.waiting_for_members_extra_time);
}

static inline bool is_epoch_over(const Run *run, u64 witness_count) {
    return run->progress.step == run->epoch.last_step
        || run->epoch.client_count < run->config.min_clients
        || witness_count < quorum(&run->config, witness_count)
        || run->progress.step >= run->config.total_steps
        || run->pending_pause;
}

static inline void end_round(Run *run) {
    Epoch *epoch = &run->epoch;
    u64 witness_count = current_round(epoch)->witness_count;
    epoch->first_round = false;
    run->progress.step = add_u32(run->progress.step, 1);
    remove_unhealthy(epoch);

    if (witness_count == 0) {
        withdraw_all(epoch);
        begin_cooldown(run);
        return;
    }
    if (epoch->last_step == 0 && has_elapsed(epoch->start_timestamp, run->config.epoch_time)) {
        epoch->last_step = add_u32(run->progress.step, DRAINING_ROUNDS);
    }
    if (is_epoch_over(run, witness_count)) {
        begin_cooldown(run);
    } else {
        begin_round(run);
    }
}

// Once an epoch: fixes its rates when Warmup starts, and clears the pending joins when its first round does.
static inline void run_first_tick_updates(Run *run) {
    if (!run->epoch.first_round) return;
    if (run->state == WARMUP && run->is_warmup_first_tick) {
        run->roster.current_epoch_rates = run->roster.future_epoch_rates;
        run->is_warmup_first_tick = false;
    }
    if (run->state == ROUND_TRAIN && run->is_training_first_tick) {
        clear_pending_joins(&run->roster);
        run->is_training_first_tick = false;
    }
}

[[gnu::noinline]] static Status tick(Run *run) {
    const Config *config = &run->config;
    switch (run->state) {
    case UNINITIALIZED:
    case FINISHED:
    case PAUSED:
        return fail(&CoordinatorErrorHalted);
    case WAITING_FOR_MEMBERS:
        run->is_warmup_first_tick = run->is_training_first_tick = true;
        if (can_begin_epoch(run)) begin_epoch(run);
        break;
    case WARMUP:
        if (state_has_lasted(run, config->warmup_time)) begin_round(run);
        break;
    case ROUND_TRAIN:
        if (state_has_lasted(run, config->max_round_train_time)) enter(run, ROUND_WITNESS);
        break;
    case ROUND_WITNESS:
        if (state_has_lasted(run, config->round_witness_time)) end_round(run);
        break;
    case COOLDOWN:
        if (state_has_lasted(run, config->cooldown_time)) end_epoch(run);
        break;
    }
    run_first_tick_updates(run);
    return OK;
}

static inline Status tick_unless_halted(Run *run) { return is_halted(run) ? OK : tick(run); }
