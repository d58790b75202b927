// What the Solana runtime offers. These stay undefined, and the linker turns each call into a syscall.
#pragma once

#include "runtime/types.h"

typedef struct {
    u64 slot;
    i64 epoch_start_timestamp;
    u64 epoch;
    u64 leader_schedule_epoch;
    i64 unix_timestamp;
} Clock;

typedef struct {
    u64 lamports_per_byte_year;
    f64 exemption_threshold;
    u8 burn_percent;
} Rent;

typedef struct {
    const Pubkey *key;
    bool is_writable;
    bool is_signer;
} SolAccountMeta;

typedef struct {
    const Pubkey *program_id;
    Slice accounts;  // of SolAccountMeta
    Slice data;
} SolInstruction;

typedef struct {
    const Pubkey *key;
    u64 *lamports;
    u64 size;
    u8 *data;
    Pubkey *owner;
    u64 rent_epoch;
    bool is_signer;
    bool is_writable;
    bool is_executable;
} SolAccountInfo;

ASSERT_SIZE(Clock, 40);
ASSERT_SIZE(Rent, 24);
ASSERT_SIZE(SolAccountMeta, 16);
ASSERT_SIZE(SolInstruction, 40);
ASSERT_SIZE(SolAccountInfo, 56);

[[noreturn]] void abort(void);
void sol_log_(const char *text, u64 length);

void sol_memmove_(void *to, const void *from, u64 size);
void sol_memset_(void *to, u8 byte, u64 size);
void sol_memcmp_(const void *left, const void *right, u64 size, i32 *order);

u64 sol_sha256(const Slice *parts, u64 count, Hash *hash);
u64 sol_get_clock_sysvar(Clock *clock);
u64 sol_get_rent_sysvar(Rent *rent);

// Both return 0 on success, and end the transaction if a seed is longer than 32 bytes.
u64 sol_create_program_address(const Slice *seeds, u64 count, const Pubkey *program, Pubkey *address);
u64 sol_try_find_program_address(const Slice *seeds, u64 count, const Pubkey *program, Pubkey *address,
                                 u8 *bump);

// Each signer is a Slice of seeds. If the callee fails, the transaction ends with the callee's error.
u64 sol_invoke_signed_c(const SolInstruction *instruction, const SolAccountInfo *accounts, u64 account_count,
                        const Slice *signers, u64 signer_count);
