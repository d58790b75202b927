// The roster, which is everyone who has ever joined, and the epoch's clients, who train now.
#pragma once

#include "coordinator/rules/rounds.h"

// Whether the client has joined for the next epoch.
static inline bool is_pending(const Roster *roster, const RosterClient *client) {
    return client->active == roster->next_active;
}

static inline u64 count_pending(const Roster *roster) {
    u64 count = 0;
    for (u64 i = 0; i < roster->client_count; i++) count += is_pending(roster, &roster->clients[i]);
    return count;
}

static inline void clear_pending_joins(Roster *roster) {
    roster->next_active = add_u64(roster->next_active, 1);
}

static inline bool is_client_at(const Epoch *epoch, u64 index, const Pubkey *signer) {
    return index < epoch->client_count && same_key(&epoch->clients[index].id.signer, signer);
}

static inline bool is_in_epoch(const Epoch *epoch, const Pubkey *signer) {
    for (u64 index = 0; index < epoch->client_count; index++) {
        if (is_client_at(epoch, index, signer)) return true;
    }
    return false;
}

static inline void withdraw_all(Epoch *epoch) {
    for (u64 i = 0; i < epoch->client_count; i++) {
        if (epoch->clients[i].state == HEALTHY) epoch->clients[i].state = WITHDRAWN;
    }
}

// Moves everyone who is not healthy to `exited_clients`. The rest move up, so their indices shift.
// The two lists together never hold more than the epoch began with.
[[gnu::noinline]] static void remove_unhealthy(Epoch *epoch) {
    u64 kept = 0;
    for (u64 i = 0; i < epoch->client_count; i++) {
        EpochClient *client = &epoch->clients[i];
        if (client->state == HEALTHY) {
            COPY(epoch->clients[kept++], *client);
        } else {
            client->exited_height = current_round(epoch)->height;
            COPY(epoch->exited_clients[epoch->exited_count++], *client);
        }
    }
    zero_bytes(&epoch->clients[kept], (epoch->client_count - kept) * sizeof(EpochClient));
    epoch->client_count = kept;
}
