// run_update: passes the owner's changes on to the coordinator, in up to four calls that the Run signs.
// Their order is fixed, so one update can configure and then resume, but cannot pause and then configure.
//
// Arguments: options of Metadata, Config, Model and Progress; of the earning and slashing rates (u64);
//            of paused (bool); of client_version (string)
// Accounts:  authority (signer), run, coordinator_instance, coordinator_account (writable),
//            coordinator_program
#pragma once

#include "coordinator/arguments/update.h"
#include "coordinator/state/instance.h"
#include "treasurer/coordinator.h"
#include "treasurer/run.h"

// One call to the coordinator. Its arguments are a range of ours, checked and then passed on as they are.
typedef struct {
    u64 discriminator;
    bool is_wanted;
    const u8 *start, *end;
} Change;

static inline void read_changes(Reader *reader, Change changes[4]) {
    Update update;
    const u8 *start = reader->at;
    read_update(reader, &update);
    bool has_update = update.has_metadata || update.has_config || update.has_model || update.has_progress;
    changes[0] = (Change){UPDATE, has_update, start, reader->at};

    u64 rate;
    start = reader->at;
    bool has_earning = READ_OPTION(reader, rate);
    bool has_slashing = READ_OPTION(reader, rate);
    changes[1] = (Change){SET_FUTURE_EPOCH_RATES, has_earning || has_slashing, start, reader->at};

    bool has_paused = read_option(reader);
    start = reader->at;
    if (has_paused) read_bool(reader);
    changes[2] = (Change){SET_PAUSED, has_paused, start, reader->at};

    Slice version;
    bool has_version = read_option(reader);
    start = reader->at;
    if (has_version) read_string(reader, &version);
    changes[3] = (Change){UPDATE_CLIENT_VERSION, has_version, start, reader->at};
}

static Status handle_run_update(Call *call) {
    Change changes[4];
    read_changes(&call->arguments, changes);

    Account *authority, *account, *instance_account, *coordinator;
    Instance instance;
    TRY(take_signer(call, "authority", &authority));
    TRY(take_fixed(call, &PAID_RUN, &account));
    TRY(take_instance(call, &instance_account, &instance));
    TRY(take_coordinator_account(call, &coordinator));
    TRY(take_coordinator_program(call));

    PaidRun *run = (PaidRun *)account->data;
    REQUIRE_OF(account, same_key(&run->main_authority, authority->key), ConstraintRaw);
    REQUIRE_OF(account, same_key(&run->coordinator_instance, instance_account->key), ConstraintRaw);
    REQUIRE_OF(account, same_key(&run->coordinator_account, coordinator->key), ConstraintRaw);
    TRY(check_writable(coordinator));

    SolAccountMeta accounts[] = {SIGNER(account), READ_ONLY(instance_account), WRITABLE(coordinator)};
    for (u64 i = 0; i < COUNT(changes); i++) {
        if (!changes[i].is_wanted) continue;
        Writer data;
        begin_instruction(&data, changes[i].discriminator);
        write_raw(&data, (Slice){changes[i].start, (u64)(changes[i].end - changes[i].start)});
        call_coordinator(call, &(Slice){accounts, COUNT(accounts)}, &data, &RUN_PDA(run->bump, run->index));
    }
    return OK;
}
