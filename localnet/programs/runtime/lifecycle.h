// Creating, resizing and closing a program's accounts, as Anchor's `init`, `realloc` and `close` do.
#pragma once

#include "runtime/system_program.h"

static inline void top_up(const Call *call, const Account *payer, const Account *account, u32 size) {
    u64 minimum = rent_exempt_minimum(size);
    if (*account->lamports < minimum) system_transfer(call, payer, account, minimum - *account->lamports);
}

// `from` must be owned by this program.
static inline void move_lamports(Account *from, Account *to, u64 lamports) {
    *from->lamports = subtract(*from->lamports, lamports);
    *to->lamports = add_u64(*to->lamports, lamports);
}

// Sets the PDA's bump. An address that is in use fails in the System program.
static inline Status create_pda(const Call *call, Account *payer, Account *account, u32 size,
                                const Pda *pda) {
    TRY(check_canonical_address(call, account, pda));
    TRY(check_writable(payer));
    TRY(check_writable(account));
    if (*account->lamports == 0) {
        system_create_account(call, payer, account, size, pda);
        return OK;
    }
    // CreateAccount refuses an address that holds lamports, and anyone can send it some.
    top_up(call, payer, account, size);
    system_allocate(call, account, size, pda);
    system_assign(call, account, pda);
    return OK;
}

// Writes the discriminator and the bump. Every other field starts as zero.
static inline Status create_fixed(const Call *call, Account *payer, Account *account, const FixedType *fixed,
                                  const Pda *pda) {
    TRY(create_pda(call, payer, account, (fixed->size + 7) / 8 * 8, pda));
    Writer fields;
    open_for_writing(account, &fixed->type, &fields);
    WRITE(&fields, *pda->bump);
    return OK;
}

// Growing charges the payer any shortfall. Shrinking gives it everything above the new minimum.
static inline Status resize_account(const Call *call, Account *payer, Account *account, u64 size) {
    REQUIRE_OF(account, size <= *account->size + MAX_GROWTH, AccountReallocExceedsLimit);
    TRY(check_writable(account));
    if (size > *account->size) {
        top_up(call, payer, account, (u32)size);
    } else if (size < *account->size) {
        move_lamports(account, payer, subtract(*account->lamports, rent_exempt_minimum((u32)size)));
    }
    *account->size = size;
    return OK;
}

static inline void close_account(Account *account, Account *spill) {
    move_lamports(account, spill, *account->lamports);
    *account->size = 0;
    COPY(*account->owner, SYSTEM_PROGRAM_ID);
}
