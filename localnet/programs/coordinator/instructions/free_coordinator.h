// free_coordinator: deletes a halted run, of any account version, and gives its rent to `spill`.
//
// Accounts: authority (signer), spill (writable), coordinator_instance (writable),
//           coordinator_account (writable)
#pragma once

#include "coordinator/accounts.h"

static Status handle_free_coordinator(Call *call) {
    Account *authority, *spill;
    RunAccounts accounts;
    TRY(take_signer(call, "authority", &authority));
    TRY(take_system_account(call, "spill", &spill));
    TRY(take_run_accounts(call, &accounts));

    Run *run;
    TRY(check_writable(spill));
    TRY(check_instance_address(call, &accounts));
    TRY(check_writable(accounts.instance_account));
    TRY(check_main_authority(&accounts, authority));
    TRY(open_run_of_any_version(&accounts, &run));

    REQUIRE(is_halted(run), CloseCoordinatorNotHalted);
    close_account(accounts.instance_account, spill);
    close_account(accounts.coordinator_account, spill);
    return OK;
}
