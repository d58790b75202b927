// participant_create: opens a user's record of claims in a run. Anyone may, before or after earning.
//
// Accounts: payer (signer, writable), user (signer), run, participant (writable), system_program
#pragma once

#include "treasurer/participant.h"
#include "treasurer/run.h"

static Status handle_participant_create(Call *call) {
    Account *payer, *user, *run, *account;
    TRY(take_signer(call, "payer", &payer));
    TRY(take_signer(call, "user", &user));
    TRY(take_fixed(call, &PAID_RUN, &run));
    TRY(take_account(call, "participant", &account));
    TRY(take_system_program(call));

    u8 bump;
    return create_fixed(call, payer, account, &PARTICIPANT, &PARTICIPANT_PDA(bump, run, user));
}
