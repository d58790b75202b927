// join_run: an authorized user asks for a place in the next epoch.
//
// Arguments: client_id (Identity)
// Accounts:  user (signer), authorization, coordinator_instance, coordinator_account (writable)
#pragma once

#include "authorizer/authorization.h"
#include "coordinator/accounts.h"
#include "coordinator/rules/tick.h"

#define JOIN_SCOPE TEXT("CoordinatorJoinRun")

static inline Status add_to_roster(Run *run, const Identity *id) {
    Roster *roster = &run->roster;
    RosterClient *client = find_in_roster(roster, &id->signer);
    if (!client) {
        // Psyche tests equality, so lowering the batch size below the roster's length lifts the limit.
        REQUIRE(roster->client_count != run->config.global_batch_size_end, MoreClientsThanBatches);
        REQUIRE(roster->client_count < MAX_CLIENTS, ClientsFull);
        client = &roster->clients[roster->client_count++];
    }
    COPY(client->id, *id);
    client->active = roster->next_active;
    return OK;
}

static Status handle_join_run(Call *call) {
    Identity id;
    READ(&call->arguments, id);

    Account *user, *authorization_account;
    Authorization authorization;
    RunAccounts accounts;
    TRY(take_signer(call, "user", &user));
    TRY(take_authorization(call, &authorization_account, &authorization));
    TRY(take_run_accounts(call, &accounts));

    Run *run;
    bool is_allowed = allows(&authorization, &accounts.instance.join_authority, user->key, &JOIN_SCOPE);
    REQUIRE_OF(authorization_account, is_allowed, ConstraintRaw);
    TRY(check_instance_address(call, &accounts));
    TRY(open_run(&accounts, &run));
    advance_nonce(run);

    REQUIRE(same_key(&id.signer, user->key), SignerMismatch);
    TRY(add_to_roster(run, &id));
    return tick_unless_halted(run);
}
