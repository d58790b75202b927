// The run's state, and the time spent in it.
#pragma once

#include "coordinator/state/run.h"

static inline u64 now(void) { return (u64)unix_timestamp(); }

static inline bool is_halted(const Run *run) {
    return run->state == UNINITIALIZED || run->state == PAUSED || run->state == FINISHED;
}

static inline void enter(Run *run, RunState state) {
    run->state = state;
    run->state_start_timestamp = now();
}

static inline void wait_or_finish(Run *run) {
    enter(run, run->progress.step < run->config.total_steps ? WAITING_FOR_MEMBERS : FINISHED);
}

// Nothing ends in the second that it began, so a duration of 0 acts as 1.
static inline bool has_elapsed(u64 since, u64 duration) {
    u64 time = now();
    return time != since && time >= add_u64(since, duration);
}

static inline bool state_has_lasted(const Run *run, u64 duration) {
    return has_elapsed(run->state_start_timestamp, duration);
}
