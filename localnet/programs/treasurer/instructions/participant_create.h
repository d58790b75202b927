// participant_create: opens a user's record of claims in a run. Anyone may, before or after earning.
//
// Accounts: payer (signer, writable), user (signer), run, participant (writable), system_program
#pragma once

#include "treasurer/participant.h"
#include "treasurer/run.h"

static Status handle_participant_create(Call *call) {
    Account *payer, *user, *run_account, *account;
    PaidRun *run;
    TRY(take_signer(call, "payer", &payer));
    TRY(take_signer(call, "user", &user));
    TRY(take_run(call, &run_account, &run));
    TRY(take_account(call, "participant", &account));
    TRY(take_system_program(call));

    u8 bump;
    TRY(create_pda(call, payer, account, PARTICIPANT_SIZE, &PARTICIPANT_PDA(bump, run_account, user)));

    Participant *participant = (Participant *)account->data;
    participant->discriminator = PARTICIPANT.discriminator;
    participant->bump = bump;
    return OK;
}
