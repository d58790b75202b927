// The System program's instructions. Each `account` is a PDA, which `pda` signs for.
#pragma once

#include "runtime/accounts.h"
#include "runtime/invoke.h"
#include "runtime/sysvars.h"

enum : u32 { SYSTEM_CREATE_ACCOUNT = 0, SYSTEM_ASSIGN = 1, SYSTEM_TRANSFER = 2, SYSTEM_ALLOCATE = 8 };

// Creates a rent-exempt account that this program owns.
static inline void system_create_account(const Call *call, const Account *payer, const Account *account,
                                         u32 size, const Pda *pda) {
    struct [[gnu::packed]] {
        u32 tag;
        u64 lamports;
        u64 size;
        Pubkey owner;
    } data = {SYSTEM_CREATE_ACCOUNT, rent_exempt_minimum(size), size, *call->program_id};
    SolAccountMeta accounts[] = {WRITABLE_SIGNER(payer), WRITABLE_SIGNER(account)};
    invoke(call, &(SolInstruction){&SYSTEM_PROGRAM_ID, {accounts, COUNT(accounts)}, BYTES_OF(data)}, pda);
}

static inline void system_transfer(const Call *call, const Account *from, const Account *to, u64 lamports) {
    struct [[gnu::packed]] {
        u32 tag;
        u64 lamports;
    } data = {SYSTEM_TRANSFER, lamports};
    SolAccountMeta accounts[] = {WRITABLE_SIGNER(from), WRITABLE(to)};
    invoke(call, &(SolInstruction){&SYSTEM_PROGRAM_ID, {accounts, COUNT(accounts)}, BYTES_OF(data)}, nullptr);
}

static inline void system_allocate(const Call *call, const Account *account, u32 size, const Pda *pda) {
    struct [[gnu::packed]] {
        u32 tag;
        u64 size;
    } data = {SYSTEM_ALLOCATE, size};
    SolAccountMeta accounts[] = {WRITABLE_SIGNER(account)};
    invoke(call, &(SolInstruction){&SYSTEM_PROGRAM_ID, {accounts, COUNT(accounts)}, BYTES_OF(data)}, pda);
}

// Makes this program the account's owner.
static inline void system_assign(const Call *call, const Account *account, const Pda *pda) {
    struct [[gnu::packed]] {
        u32 tag;
        Pubkey owner;
    } data = {SYSTEM_ASSIGN, *call->program_id};
    SolAccountMeta accounts[] = {WRITABLE_SIGNER(account)};
    invoke(call, &(SolInstruction){&SYSTEM_PROGRAM_ID, {accounts, COUNT(accounts)}, BYTES_OF(data)}, pda);
}
