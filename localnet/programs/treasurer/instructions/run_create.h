// run_create: makes the Run and its vault, then has the coordinator create a run that the Run owns.
// The main authority need not sign. The coordinator checks its own two accounts.
//
// Arguments: index (u64), run_id (string), client_version (string), main_authority (key),
//            join_authority (key)
// Accounts:  payer (signer, writable), run (writable), run_collateral (writable), collateral_mint,
//            coordinator_instance (writable), coordinator_account (writable), coordinator_program,
//            associated_token_program, token_program, system_program
#pragma once

#include "treasurer/coordinator.h"
#include "treasurer/errors.h"
#include "treasurer/run.h"

static Status handle_run_create(Call *call) {
    PaidRun run;
    Slice run_id, client_version;
    ZERO(run);
    READ(&call->arguments, run.index);
    read_string(&call->arguments, &run_id);
    read_string(&call->arguments, &client_version);
    READ(&call->arguments, run.main_authority);
    READ(&call->arguments, run.join_authority);

    Account *payer, *account, *vault, *mint, *instance, *coordinator;
    TRY(take_signer(call, "payer", &payer));
    TRY(take_account(call, "run", &account));
    TRY(take_account(call, "run_collateral", &vault));
    TRY(take_mint(call, "collateral_mint", &mint));
    TRY(take_account(call, "coordinator_instance", &instance));
    TRY(take_account(call, "coordinator_account", &coordinator));
    TRY(take_coordinator_program(call));
    TRY(take_associated_token_program(call));
    TRY(take_token_program(call));
    TRY(take_system_program(call));

    TRY(create_fixed(call, payer, account, &PAID_RUN, &RUN_PDA(run.bump, run.index)));
    TRY(create_vault(call, payer, vault, account, mint));
    TRY(check_writable(instance));
    TRY(check_writable(coordinator));

    REQUIRE(run_id.length <= MAX_SEED_LENGTH, RunIdInvalidLength);
    run.discriminator = PAID_RUN.type.discriminator;
    COPY(run.coordinator_account, *coordinator->key);
    COPY(run.coordinator_instance, *instance->key);
    COPY(run.collateral_mint, *mint->key);
    COPY(*(PaidRun *)account->data, run);

    Writer data;
    begin_instruction(&data, INIT_COORDINATOR);
    WRITE(&data, *account->key);
    WRITE(&data, run.join_authority);
    write_bytes(&data, run_id);
    write_bytes(&data, client_version);
    SolAccountMeta accounts[] = {
        WRITABLE_SIGNER(payer), WRITABLE(instance), WRITABLE(coordinator), {.key = &SYSTEM_PROGRAM_ID},
    };
    call_coordinator(call, &(Slice){accounts, COUNT(accounts)}, &data, nullptr);
    return OK;
}
