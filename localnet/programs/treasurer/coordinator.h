// The coordinator as the treasurer sees it: an account to read, and instructions to call.
#pragma once

#include "coordinator/state/run.h"

constexpr u64 INIT_COORDINATOR = DISCRIMINATOR(0x14399449e8857a19);
constexpr u64 UPDATE = DISCRIMINATOR(0xdbc858b09e3ffd7f);
constexpr u64 SET_FUTURE_EPOCH_RATES = DISCRIMINATOR(0xef15a057c7c8b681);
constexpr u64 SET_PAUSED = DISCRIMINATOR(0x5b3c7dc0b0e1a6da);
constexpr u64 UPDATE_CLIENT_VERSION = DISCRIMINATOR(0xc1152e3c33020dfb);

static inline Status take_coordinator_account(Call *call, Account **account) {
    return take_typed(call, "coordinator_account", &COORDINATOR_ACCOUNT, account);
}

static inline Status take_coordinator_program(Call *call) {
    return take_program(call, "coordinator_program", &COORDINATOR_ID);
}

// The arguments are put together on the heap, since a client version may be longer than a stack frame.
static inline void begin_instruction(Writer *data, u64 discriminator) {
    *data = (Writer){.at = HEAP, .left = HEAP_SIZE};
    WRITE(data, discriminator);
}

// `accounts` is a Slice of SolAccountMeta. The coordinator's errors pass through.
static inline void call_coordinator(const Call *call, const Slice *accounts, const Writer *data,
                                    const Pda *signer) {
    invoke(call, &(SolInstruction){&COORDINATOR_ID, *accounts, {HEAP, HEAP_SIZE - data->left}}, signer);
}
