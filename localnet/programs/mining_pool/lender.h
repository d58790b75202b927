// The Lender account: one user's part in one pool. Only its address names the two. It is edited in place.
#pragma once

#include "runtime/prelude.h"

typedef struct [[gnu::packed]] {
    u64 discriminator;
    u8 bump;
    u64 deposited_collateral_amount;
    u64 claimed_redeemable_amount;
} Lender;

ASSERT_SIZE(Lender, 25);

static const FixedType LENDER = {
    "lender", {&MINING_POOL_ID, DISCRIMINATOR(0x6b1eaf1fe852b47c)}, sizeof(Lender)};

#define LENDER_PDA(bump, pool, user) \
    PDA(&(bump), TEXT("Lender"), BYTES_OF(*(pool)->key), BYTES_OF(*(user)->key))

// It must be writable too.
static inline Status check_lender(const Call *call, const Account *account, const Account *pool,
                                  const Account *user) {
    Lender *lender = (Lender *)account->data;
    TRY(check_address(call, account, &LENDER_PDA(lender->bump, pool, user)));
    return check_writable(account);
}
