// init_coordinator: claims a run id. The coordinator account is too large for a program to create, so an
// earlier System instruction in the same transaction does that.
//
// Arguments: main_authority (key), join_authority (key), run_id (string), client_version (string)
// Accounts:  payer (signer, writable), coordinator_instance (writable), coordinator_account (writable),
//            system_program
#pragma once

#include "coordinator/accounts.h"

static Status handle_init_coordinator(Call *call) {
    Instance instance;
    Slice client_version;
    READ(&call->arguments, instance.main_authority);
    READ(&call->arguments, instance.join_authority);
    read_string(&call->arguments, &instance.run_id);
    read_string(&call->arguments, &client_version);

    Account *payer, *instance_account, *account;
    TRY(take_signer(call, "payer", &payer));
    TRY(take_account(call, "coordinator_instance", &instance_account));
    TRY(take_account(call, "coordinator_account", &account));
    TRY(take_system_program(call));

    TRY(create_pda(call, payer, instance_account, INSTANCE_SIZE, &INSTANCE_PDA(instance)));
    TRY(check_writable(account));
    REQUIRE_OF(account, same_key(account->owner, &COORDINATOR_ID), ConstraintOwner);

    REQUIRE(*account->size == sizeof(Run), CoordinatorAccountIncorrectSize);
    Run *run = (Run *)account->data;
    REQUIRE(run->discriminator == 0, AccountDiscriminatorAlreadySet);

    COPY(instance.coordinator_account, *account->key);
    store_instance(instance_account, &instance);
    run->discriminator = COORDINATOR_ACCOUNT.discriminator;
    run->version = ACCOUNT_VERSION;
    store_text(run->run_id, sizeof run->run_id, instance.run_id);
    store_text(run->client_version, sizeof run->client_version, client_version);
    return OK;
}
