// Anchor's account checks.
//
// Anchor decodes the arguments, then makes two passes, and the first failure is the result. It takes every
// account in list order and checks its kind: the `take_` functions. Then it checks each one's constraints:
// the `check_` functions.
#pragma once

#include "runtime/call.h"
#include "runtime/program_ids.h"

typedef struct {
    const Pubkey *owner;
    u64 discriminator;
} AccountType;

// Handlers read their arguments and then take an account, so this is where arguments that did not decode are
// reported: no handler can forget to. Trailing bytes are ignored.
[[gnu::noinline]] static Status take_account(Call *call, const char *name, Account **account) {
    REQUIRE(!call->arguments.failed, InstructionDidNotDeserialize);
    if (call->accounts_taken == call->account_count) return fail_for_account(name, &AccountNotEnoughKeys);
    *account = &call->accounts[call->accounts_taken++];
    (*account)->name = name;
    return OK;
}

static inline Status take_signer(Call *call, const char *name, Account **signer) {
    TRY(take_account(call, name, signer));
    REQUIRE_OF(*signer, (*signer)->is_signer, AccountNotSigner);
    return OK;
}

static inline Status take_system_account(Call *call, const char *name, Account **account) {
    TRY(take_account(call, name, account));
    REQUIRE_OF(*account, same_key((*account)->owner, &SYSTEM_PROGRAM_ID), AccountNotSystemOwned);
    return OK;
}

static inline Status take_program(Call *call, const char *name, const Pubkey *id) {
    Account *program;
    TRY(take_account(call, name, &program));
    REQUIRE_OF(program, same_key(program->key, id), InvalidProgramId);
    REQUIRE_OF(program, program->is_executable, InvalidProgramExecutable);
    return OK;
}

static inline Status take_system_program(Call *call) {
    return take_program(call, "system_program", &SYSTEM_PROGRAM_ID);
}

static inline Status check_type(const Account *account, const AccountType *type) {
    REQUIRE_OF(account, same_key(account->owner, type->owner), AccountOwnedByWrongProgram);
    REQUIRE_OF(account, *account->size >= sizeof type->discriminator, AccountDiscriminatorNotFound);
    REQUIRE_OF(account, *(u64 *)account->data == type->discriminator, AccountDiscriminatorMismatch);
    return OK;
}

static inline Status check_exists(const Account *account) {
    bool is_absent = same_key(account->owner, &SYSTEM_PROGRAM_ID) && *account->lamports == 0;
    REQUIRE_OF(account, !is_absent, AccountNotInitialized);
    return OK;
}

static inline Status take_typed(Call *call, const char *name, const AccountType *type, Account **account) {
    TRY(take_account(call, name, account));
    TRY(check_exists(*account));
    return check_type(*account, type);
}

// A Borsh account whose encoding is always `size` bytes, so that a packed struct can be laid over it. It
// starts with its discriminator and its PDA's bump, and zeros pad it to a multiple of eight bytes.
typedef struct {
    const char *name;
    AccountType type;
    u32 size;
} FixedType;

static inline Status take_fixed(Call *call, const FixedType *fixed, Account **account) {
    TRY(take_typed(call, fixed->name, &fixed->type, account));
    REQUIRE_OF(*account, *(*account)->size >= fixed->size, AccountDidNotDeserialize);
    return OK;
}

// Points `fields` after the discriminator.
static inline void open_for_reading(const Account *account, Reader *fields) {
    *fields = (Reader){.at = account->data, .left = *account->size};
    take(fields, sizeof(u64));
}

// Writes the discriminator, and points `fields` after it.
static inline void open_for_writing(Account *account, const AccountType *type, Writer *fields) {
    *fields = (Writer){.at = account->data, .left = *account->size};
    WRITE(fields, type->discriminator);
}

static inline Status check_writable(const Account *account) {
    REQUIRE_OF(account, account->is_writable, ConstraintMut);
    return OK;
}
