// Cross-program invocation.
#pragma once

#include "runtime/pda.h"

#define READ_ONLY(account) {.key = (account)->key}
#define SIGNER(account) {.key = (account)->key, .is_signer = true}
#define WRITABLE(account) {.key = (account)->key, .is_writable = true}
#define WRITABLE_SIGNER(account) {.key = (account)->key, .is_writable = true, .is_signer = true}

// The callee may use any of the call's accounts, and what it changes shows in their views afterwards.
// `signer` is a PDA of this program that signs, or null. If the callee fails, this does not return.
[[gnu::noinline]] static void invoke(const Call *call, const SolInstruction *instruction, const Pda *signer) {
    SolAccountInfo infos[MAX_ACCOUNTS];
    for (u64 i = 0; i < call->account_count; i++) {
        const Account *account = &call->accounts[i];
        infos[i] = (SolAccountInfo){
            .key = account->key,
            .lamports = account->lamports,
            .size = *account->size,
            .data = account->data,
            .owner = account->owner,
            .is_signer = account->is_signer,
            .is_writable = account->is_writable,
            .is_executable = account->is_executable,
        };
    }
    Slice seeds = {};
    if (signer) seeds = (Slice){signer->seeds, signer->count};
    if (sol_invoke_signed_c(instruction, infos, call->account_count, &seeds, signer ? 1 : 0) != 0) {
        panic("the call to another program failed");
    }
}
