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

// One call to the coordinator. Its arguments are a stretch of ours, checked and then passed on as they are.
typedef struct {
    u64 discriminator;
    bool is_wanted;
    Slice arguments;
} Change;

static inline void begin_change(const Reader *reader, u64 discriminator, Change *change) {
    *change = (Change){.discriminator = discriminator, .arguments.start = reader->at};
}

static inline void end_change(const Reader *reader, bool is_wanted, Change *change) {
    change->is_wanted = is_wanted;
    change->arguments.length = (u64)(reader->at - (const u8 *)change->arguments.start);
}

static inline void read_settings(Reader *reader, Change *change) {
    Update update;
    begin_change(reader, UPDATE, change);
    read_update(reader, &update);
    end_change(reader, update.has_metadata || update.has_config || update.has_model || update.has_progress,
               change);
}

static inline void read_rates(Reader *reader, Change *change) {
    u64 rate;
    begin_change(reader, SET_FUTURE_EPOCH_RATES, change);
    bool has_earning = READ_OPTION(reader, rate);
    bool has_slashing = READ_OPTION(reader, rate);
    end_change(reader, has_earning || has_slashing, change);
}

static inline void read_paused(Reader *reader, Change *change) {
    bool is_given = read_option(reader);
    begin_change(reader, SET_PAUSED, change);
    if (is_given) read_bool(reader);
    end_change(reader, is_given, change);
}

static inline void read_client_version(Reader *reader, Change *change) {
    Slice version;
    bool is_given = read_option(reader);
    begin_change(reader, UPDATE_CLIENT_VERSION, change);
    if (is_given) read_string(reader, &version);
    end_change(reader, is_given, change);
}

static Status handle_run_update(Call *call) {
    Change changes[4];
    read_settings(&call->arguments, &changes[0]);
    read_rates(&call->arguments, &changes[1]);
    read_paused(&call->arguments, &changes[2]);
    read_client_version(&call->arguments, &changes[3]);

    Account *authority, *account, *instance_account, *coordinator;
    PaidRun *run;
    Instance instance;
    TRY(take_signer(call, "authority", &authority));
    TRY(take_run(call, &account, &run));
    TRY(take_account(call, "coordinator_instance", &instance_account));
    TRY(load_instance(instance_account, &instance));
    TRY(take_coordinator_account(call, &coordinator));
    TRY(take_coordinator_program(call));

    REQUIRE_OF(account, same_key(&run->main_authority, authority->key), ConstraintRaw);
    REQUIRE_OF(account, same_key(&run->coordinator_instance, instance_account->key), ConstraintRaw);
    REQUIRE_OF(account, same_key(&run->coordinator_account, coordinator->key), ConstraintRaw);
    TRY(check_writable(coordinator));

    SolAccountMeta accounts[] = {SIGNER(account), READ_ONLY(instance_account), WRITABLE(coordinator)};
    for (u64 i = 0; i < COUNT(changes); i++) {
        if (!changes[i].is_wanted) continue;
        Writer data;
        begin_instruction(&data, changes[i].discriminator);
        write_raw(&data, changes[i].arguments);
        call_coordinator(call, &(Slice){accounts, COUNT(accounts)}, &data, &RUN_PDA(run->bump, run->index));
    }
    return OK;
}
