// An epoch's rewards, in points. This program moves no tokens.
#pragma once

#include "coordinator/rules/clients.h"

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
