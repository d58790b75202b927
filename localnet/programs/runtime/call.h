// What an instruction's handler is given: the accounts, and the arguments still encoded.
#pragma once

#include "runtime/borsh.h"
#include "runtime/errors.h"

constexpr u64 MAX_ACCOUNTS = 16;   // no instruction names more, and extra ones are ignored
constexpr u64 MAX_GROWTH = 10240;  // the room that the runtime leaves after each account's data

// A view into the runtime's input. An account listed twice has two views of the same bytes.
typedef struct {
    const char *name;  // its role in this instruction, for the log
    const Pubkey *key;
    Pubkey *owner;
    u64 *lamports;
    u64 *size;
    u8 *data;
    bool is_signer;
    bool is_writable;
    bool is_executable;
} Account;

typedef struct {
    const Pubkey *program_id;
    Reader arguments;
    Account accounts[MAX_ACCOUNTS];
    u64 account_count;
    u64 accounts_taken;
} Call;
