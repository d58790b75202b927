// The instance account: found from the run id, it names the run's authorities and its coordinator account.
#pragma once

#include "runtime/prelude.h"

static const AccountType INSTANCE = {&COORDINATOR_ID, DISCRIMINATOR(0x9c099910af181ffc)};

constexpr u32 INSTANCE_SIZE = 173;

// Borsh, in this order, then zeros. It never changes.
typedef struct {
    u8 bump;
    Pubkey main_authority;
    Pubkey join_authority;
    Pubkey coordinator_account;
    Slice run_id;
} Instance;

#define INSTANCE_PDA(instance) PDA(&(instance).bump, TEXT("coordinator"), (instance).run_id)

static inline Status take_instance(Call *call, Account **account, Instance *instance) {
    Reader fields;
    TRY(take_typed(call, "coordinator_instance", &INSTANCE, account));
    open_for_reading(*account, &fields);
    READ(&fields, instance->bump);
    READ(&fields, instance->main_authority);
    READ(&fields, instance->join_authority);
    READ(&fields, instance->coordinator_account);
    read_string(&fields, &instance->run_id);
    REQUIRE_OF(*account, !fields.failed, AccountDidNotDeserialize);
    return OK;
}

static inline void store_instance(Account *account, const Instance *instance) {
    Writer fields;
    open_for_writing(account, &INSTANCE, &fields);
    WRITE(&fields, instance->bump);
    WRITE(&fields, instance->main_authority);
    WRITE(&fields, instance->join_authority);
    WRITE(&fields, instance->coordinator_account);
    write_bytes(&fields, instance->run_id);
}
