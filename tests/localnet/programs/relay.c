// Passes its data and accounts on to another program, signing as its PDA, as a run's on-chain owner would.
//
// Accounts: the program to call, the PDA, then the rest of the callee's accounts

#include "runtime/accounts.h"
#include "runtime/entrypoint.h"
#include "runtime/invoke.h"

static Status dispatch(Call *call, [[maybe_unused]] u64 discriminator) {
    Account *callee, *signer;
    TRY(take_account(call, "callee", &callee));
    TRY(take_account(call, "signer", &signer));

    u8 bump;
    Pda pda = PDA(&bump, TEXT("relay"));
    TRY(check_canonical_address(call, signer, &pda));

    SolAccountMeta accounts[MAX_ACCOUNTS];
    for (u64 i = 1; i < call->account_count; i++) {
        const Account *account = &call->accounts[i];
        accounts[i - 1] = (SolAccountMeta){account->key, account->is_writable, account == signer};
    }
    Slice data = {call->arguments.at, call->arguments.left};
    invoke(call, &(SolInstruction){callee->key, {accounts, call->account_count - 1}, data}, &pda);
    return OK;
}
