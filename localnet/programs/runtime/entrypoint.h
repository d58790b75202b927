// Where the runtime enters. A program includes this once, and defines `dispatch`.
#pragma once

#include "runtime/call.h"

// Tries each of the program's instructions with HANDLE, then fails with InstructionFallbackNotFound.
static Status dispatch(Call *call, u64 discriminator);

#define HANDLE(hex, name, handler)                 \
    do {                                           \
        if (discriminator == DISCRIMINATOR(hex)) { \
            LOG("Instruction: " name);             \
            return handler(call);                  \
        }                                          \
    } while (false)

// The input is a count and that many accounts, the instruction data after its length, and the program's id.
// An account is this, its data, room to grow, padding to eight bytes and a rent epoch. One that was
// listed before is only the first eight bytes.
typedef struct {
    u8 same_as;  // the index of the earlier listing, or FIRST_LISTING
    bool is_signer;
    bool is_writable;
    bool is_executable;
    u32 padding;
    Pubkey key;
    Pubkey owner;
    u64 lamports;
    u64 size;
    u8 data[];
} InputAccount;

ASSERT_OFFSET(InputAccount, data, 88);

constexpr u8 FIRST_LISTING = 0xff;

static inline u64 input_size(const InputAccount *input) {
    if (input->same_as != FIRST_LISTING) return sizeof(u64);
    u64 padded_data = (input->size + MAX_GROWTH + 7) / 8 * 8;
    return sizeof *input + padded_data + sizeof(u64);
}

static inline void add_account(Call *call, InputAccount *input) {
    Account *account = &call->accounts[call->account_count++];
    if (input->same_as != FIRST_LISTING) {
        *account = call->accounts[input->same_as];
        return;
    }
    *account = (Account){
        .key = &input->key,
        .owner = &input->owner,
        .lamports = &input->lamports,
        .size = &input->size,
        .data = input->data,
        .is_signer = input->is_signer,
        .is_writable = input->is_writable,
        .is_executable = input->is_executable,
    };
}

static inline void read_input(u8 *input, Call *call) {
    u64 listed = *(u64 *)input;
    input += sizeof listed;
    call->account_count = call->accounts_taken = 0;
    for (u64 i = 0; i < listed; i++) {
        if (i < MAX_ACCOUNTS) add_account(call, (InputAccount *)input);
        input += input_size((InputAccount *)input);
    }

    u64 data_size = *(u64 *)input;
    input += sizeof data_size;
    call->arguments = (Reader){.at = input, .left = data_size};
    call->program_id = (const Pubkey *)(input + data_size);
}

Status entrypoint(u8 *input) {
    Call call;
    read_input(input, &call);
    u64 discriminator;  // zero when the data is too short, which names no instruction
    READ(&call.arguments, discriminator);
    return dispatch(&call, discriminator);
}
