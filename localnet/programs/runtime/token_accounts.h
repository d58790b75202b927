// SPL Token's accounts, and Anchor's checks of them. Token-2022 is refused, as another program's.
#pragma once

#include "runtime/accounts.h"

typedef struct [[gnu::packed]] {
    u32 has_mint_authority;
    Pubkey mint_authority;
    u64 supply;
    u8 decimals;
    u8 is_initialized;
    u32 has_freeze_authority;
    Pubkey freeze_authority;
} Mint;

typedef struct [[gnu::packed]] {
    Pubkey mint;
    Pubkey owner;
    u64 amount;
    u32 has_delegate;
    Pubkey delegate;
    u8 state;  // 0 until initialized
    u32 is_native;
    u64 native_reserve;
    u64 delegated_amount;
    u32 has_close_authority;
    Pubkey close_authority;
} TokenAccount;

ASSERT_SIZE(Mint, 82);
ASSERT_OFFSET(Mint, is_initialized, 45);
ASSERT_SIZE(TokenAccount, 165);
ASSERT_OFFSET(TokenAccount, has_delegate, 72);
ASSERT_OFFSET(TokenAccount, state, 108);

static inline const TokenAccount *tokens_in(const Account *account) { return (TokenAccount *)account->data; }

// SPL Token's accounts have no discriminator: their sizes tell them apart.
static inline Status take_token_state(Call *call, const char *name, u64 size, Account **account) {
    TRY(take_account(call, name, account));
    TRY(check_exists(*account));
    REQUIRE_OF(*account, same_key((*account)->owner, &TOKEN_PROGRAM_ID), AccountOwnedByWrongProgram);
    REQUIRE_OF(*account, *(*account)->size == size, InvalidAccountData);
    return OK;
}

static inline Status take_mint(Call *call, const char *name, Account **mint) {
    TRY(take_token_state(call, name, sizeof(Mint), mint));
    REQUIRE_OF(*mint, ((Mint *)(*mint)->data)->is_initialized, UninitializedAccount);
    return OK;
}

static inline Status take_token_account(Call *call, const char *name, Account **account) {
    TRY(take_token_state(call, name, sizeof(TokenAccount), account));
    REQUIRE_OF(*account, tokens_in(*account)->state != 0, UninitializedAccount);
    return OK;
}

static inline Status take_token_program(Call *call) {
    return take_program(call, "token_program", &TOKEN_PROGRAM_ID);
}

static inline Status take_associated_token_program(Call *call) {
    return take_program(call, "associated_token_program", &ASSOCIATED_TOKEN_PROGRAM_ID);
}

// A writable account for this mint, which only `owner` can spend from. Its address may be anything.
static inline Status check_own_tokens(const Account *account, const Account *owner, const Pubkey *mint) {
    const TokenAccount *tokens = tokens_in(account);
    TRY(check_writable(account));
    REQUIRE_OF(account, same_key(&tokens->mint, mint), ConstraintRaw);
    REQUIRE_OF(account, same_key(&tokens->owner, owner->key), ConstraintRaw);
    REQUIRE_OF(account, !tokens->has_delegate, ConstraintRaw);
    return OK;
}

// A vault is the associated token account of a PDA. It must be writable.
static inline Status check_vault(const Account *vault, const Account *owner, const Pubkey *mint) {
    REQUIRE_OF(vault, same_key(&tokens_in(vault)->owner, owner->key), ConstraintTokenOwner);

    const Slice seeds[] = {BYTES_OF(*owner->key), BYTES_OF(TOKEN_PROGRAM_ID), BYTES_OF(*mint)};
    Pubkey address;
    u8 bump;
    if (sol_try_find_program_address(seeds, COUNT(seeds), &ASSOCIATED_TOKEN_PROGRAM_ID, &address, &bump)) {
        panic("the seeds derive no address");
    }
    REQUIRE_OF(vault, same_key(vault->key, &address), ConstraintAssociated);
    return check_writable(vault);
}
