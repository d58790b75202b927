// An epoch's beginning, its end and its rewards.
#pragma once

#include "coordinator/rules/checkpoint.h"
#include "coordinator/rules/clients.h"

// Whether anyone who finished the last epoch, and so holds the model, has joined the next.
static inline bool has_returning_client(const Epoch *epoch, const Roster *roster) {
    u64 index = 0;
    for (u64 i = 0; i < roster->client_count; i++) {
        const RosterClient *client = &roster->clients[i];
        if (!is_client_at(epoch, index, &client->id.signer)) continue;
        if (is_pending(roster, client)) return true;
        index++;
    }
    return false;
}

static inline void begin_epoch(Run *run) {
    Epoch *epoch = &run->epoch;
    const Roster *roster = &run->roster;
    remove_unhealthy(epoch);
    if (!has_returning_client(epoch, roster)) switch_to_repo(&run->model.checkpoint);

    Flag cold_start_epoch = epoch->cold_start_epoch;
    ZERO(*epoch);
    epoch->cold_start_epoch = cold_start_epoch;
    epoch->first_round = true;
    epoch->start_step = run->progress.step;
    epoch->start_timestamp = now();
    for (u64 i = 0; i < roster->client_count; i++) {
        const RosterClient *client = &roster->clients[i];
        if (is_pending(roster, client)) COPY(epoch->clients[epoch->client_count++].id, client->id);
    }
    enter(run, WARMUP);
}

static inline void begin_cooldown(Run *run) {
    Round *round = current_round(&run->epoch);
    ZERO(round->witnesses);
    round->witness_count = 0;
    enter(run, COOLDOWN);
}

static inline void pause(Run *run) {
    withdraw_all(&run->epoch);
    run->epoch.cold_start_epoch = true;
    enter(run, PAUSED);
}

// Rewards are points: this program moves no tokens.
// Those still healthy share the rate equally, whatever they did, and the remainder is lost.
// Nobody is slashed: that takes an ejected client, and no instruction ejects one.
static inline void award_points(const Epoch *epoch, Roster *roster) {
    if (epoch->client_count == 0) return;
    u64 share = roster->current_epoch_rates.earning_rate_total_shared / epoch->client_count;

    u64 index = 0;
    for (u64 i = 0; i < roster->client_count; i++) {
        RosterClient *client = &roster->clients[i];
        if (!is_client_at(epoch, index, &client->id.signer)) continue;
        if (epoch->clients[index].state == HEALTHY) client->earned = add_u64(client->earned, share);
        index++;
    }
}

static inline void end_epoch(Run *run) {
    run->progress.epoch_start_data_index = next_data_index(run);
    run->progress.epoch = add_u16(run->progress.epoch, 1);
    remove_unhealthy(&run->epoch);
    switch_to_p2p(&run->model.checkpoint);

    if (run->pending_pause) {
        run->pending_pause = false;
        pause(run);  // before `award_points`, so nobody earns anything for an epoch that is paused
    } else {
        run->epoch.cold_start_epoch = false;
        wait_or_finish(run);
    }
    award_points(&run->epoch, &run->roster);
}
