// participant_claim: pays one base unit for each point. Points are not backed: the vault may be short.
//
// Arguments: claim_earned_points (u64)
// Accounts:  user (signer), user_collateral (writable), run (writable), run_collateral (writable),
//            coordinator_account, participant (writable), token_program
#pragma once

#include "treasurer/coordinator.h"
#include "treasurer/errors.h"
#include "treasurer/participant.h"
#include "treasurer/run.h"

static inline Status open_roster(const Account *coordinator, Roster **roster) {
    if (*coordinator->size < sizeof(Run)) panic("the coordinator account is too short");
    Run *run = (Run *)coordinator->data;
    REQUIRE_OF(coordinator, run->version == ACCOUNT_VERSION, ConstraintRaw);
    *roster = &run->roster;
    return OK;
}

// Over every epoch so far. As in Psyche, points slashed are not taken off.
static inline u64 points_earned(Roster *roster, const Pubkey *user) {
    const RosterClient *client = find_in_roster(roster, user);
    return client ? client->earned : 0;
}

static Status handle_participant_claim(Call *call) {
    u64 points;
    READ(&call->arguments, points);

    Account *user, *destination, *run_account, *vault, *coordinator, *account;
    TRY(take_signer(call, "user", &user));
    TRY(take_token_account(call, "user_collateral", &destination));
    TRY(take_fixed(call, &PAID_RUN, &run_account));
    TRY(take_token_account(call, "run_collateral", &vault));
    TRY(take_coordinator_account(call, &coordinator));
    TRY(take_fixed(call, &PARTICIPANT, &account));
    TRY(take_token_program(call));

    PaidRun *run = (PaidRun *)run_account->data;
    Participant *participant = (Participant *)account->data;
    Roster *roster;
    TRY(check_own_tokens(destination, user, &run->collateral_mint));
    TRY(check_writable(run_account));
    REQUIRE_OF(run_account, same_key(&run->coordinator_account, coordinator->key), ConstraintRaw);
    TRY(check_vault(vault, run_account, &run->collateral_mint));
    TRY(open_roster(coordinator, &roster));
    TRY(check_address(call, account, &PARTICIPANT_PDA(participant->bump, run_account, user)));
    TRY(check_writable(account));

    u64 unclaimed = subtract(points_earned(roster, user->key), participant->claimed_earned_points);
    REQUIRE(points <= unclaimed, InvalidParameter);

    participant->claimed_collateral_amount = add_u64(participant->claimed_collateral_amount, points);
    participant->claimed_earned_points = add_u64(participant->claimed_earned_points, points);
    run->total_claimed_collateral_amount = add_u64(run->total_claimed_collateral_amount, points);
    run->total_claimed_earned_points = add_u64(run->total_claimed_earned_points, points);
    Transfer payment = {vault, destination, run_account, points};
    transfer_tokens(call, &payment, &RUN_PDA(run->bump, run->index));
    return OK;
}
