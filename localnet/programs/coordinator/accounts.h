// The two accounts of a run, which end every instruction's list, and the checks that tie them together.
#pragma once

#include "coordinator/errors.h"
#include "coordinator/rules/phase.h"
#include "coordinator/state/instance.h"

typedef struct {
    Account *instance_account;
    Account *coordinator_account;
    Instance instance;
} RunAccounts;

static inline Status take_run_accounts(Call *call, RunAccounts *accounts) {
    TRY(take_instance(call, &accounts->instance_account, &accounts->instance));
    TRY(take_account(call, "coordinator_account", &accounts->coordinator_account));
    return check_type(accounts->coordinator_account, &COORDINATOR_ACCOUNT);
}

static inline Status check_instance_address(const Call *call, RunAccounts *accounts) {
    return check_address(call, accounts->instance_account, &INSTANCE_PDA(accounts->instance));
}

static inline Status check_main_authority(const RunAccounts *accounts, const Account *signer) {
    bool is_authority = same_key(&accounts->instance.main_authority, signer->key);
    REQUIRE_OF(accounts->instance_account, is_authority, ConstraintRaw);
    return OK;
}

static inline Status open_run_of_any_version(const RunAccounts *accounts, Run **run) {
    const Account *account = accounts->coordinator_account;
    TRY(check_writable(account));
    REQUIRE_OF(account, same_key(account->key, &accounts->instance.coordinator_account), ConstraintRaw);
    if (*account->size < sizeof(Run)) panic("the coordinator account is too short");
    *run = (Run *)account->data;
    return OK;
}

static inline Status open_run(const RunAccounts *accounts, Run **run) {
    TRY(open_run_of_any_version(accounts, run));
    REQUIRE_OF(accounts->coordinator_account, (*run)->version == ACCOUNT_VERSION, ConstraintRaw);
    return OK;
}

static inline void advance_nonce(Run *run) { run->nonce = add_u64(run->nonce, 1); }

// Accounts: authority (signer), coordinator_instance, coordinator_account (writable)
[[gnu::noinline]] static Status open_run_as_owner(Call *call, Run **run) {
    Account *authority;
    RunAccounts accounts;
    TRY(take_signer(call, "authority", &authority));
    TRY(take_run_accounts(call, &accounts));

    TRY(check_instance_address(call, &accounts));
    TRY(check_main_authority(&accounts, authority));
    return open_run(&accounts, run);
}

// Advances the nonce too.
// Accounts: user (signer), coordinator_instance, coordinator_account (writable)
[[gnu::noinline]] static Status open_run_as_user(Call *call, Account **user, Run **run) {
    RunAccounts accounts;
    TRY(take_signer(call, "user", user));
    TRY(take_run_accounts(call, &accounts));

    TRY(check_instance_address(call, &accounts));
    TRY(open_run(&accounts, run));
    advance_nonce(*run);
    return OK;
}

// The same accounts, for what only a client on the roster may send, and only while the run is not halted.
static inline Status open_run_as_client(Call *call, Account **user, Run **run) {
    TRY(open_run_as_user(call, user, run));
    REQUIRE(find_in_roster(&(*run)->roster, (*user)->key), SignerNotAClient);
    REQUIRE(!is_halted(*run), CoordinatorErrorHalted);
    return OK;
}
