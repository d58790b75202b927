// The instructions of SPL Token and of the Associated Token program. Their errors pass through.
#pragma once

#include "runtime/invoke.h"
#include "runtime/token_accounts.h"

enum : u8 { ASSOCIATED_TOKEN_CREATE = 0, TOKEN_TRANSFER = 3 };

typedef struct {
    const Account *from, *to, *authority;
    u64 amount;
} Transfer;

// `signer` has the authority's seeds, or is null if the authority signed the transaction.
static inline void transfer_tokens(const Call *call, const Transfer *transfer, const Pda *signer) {
    struct [[gnu::packed]] {
        u8 tag;
        u64 amount;
    } data = {TOKEN_TRANSFER, transfer->amount};
    SolAccountMeta accounts[] = {
        WRITABLE(transfer->from), WRITABLE(transfer->to), SIGNER(transfer->authority),
    };
    invoke(call, &(SolInstruction){&TOKEN_PROGRAM_ID, {accounts, COUNT(accounts)}, BYTES_OF(data)}, signer);
}

// The callee checks the vault's address, and fails if someone has already created it.
static inline Status create_vault(const Call *call, const Account *payer, const Account *vault,
                                  const Account *owner, const Account *mint) {
    TRY(check_writable(vault));
    u8 tag = ASSOCIATED_TOKEN_CREATE;
    SolAccountMeta accounts[] = {
        WRITABLE_SIGNER(payer), WRITABLE(vault), READ_ONLY(owner), READ_ONLY(mint),
        {.key = &SYSTEM_PROGRAM_ID}, {.key = &TOKEN_PROGRAM_ID},
    };
    SolInstruction create = {&ASSOCIATED_TOKEN_PROGRAM_ID, {accounts, COUNT(accounts)}, BYTES_OF(tag)};
    invoke(call, &create, nullptr);
    return OK;
}
