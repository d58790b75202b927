// Program-derived addresses.
#pragma once

#include "runtime/call.h"

constexpr u64 MAX_SEED_LENGTH = 32;

// Seeds, of which the last is the bump.
typedef struct {
    const Slice *seeds;
    u64 count;
    u8 *bump;
} Pda;

#define PDA(bump_pointer, ...)                                  \
    ((Pda){                                                     \
        .seeds = (Slice[]){__VA_ARGS__, {(bump_pointer), 1}},   \
        .count = COUNT(((Slice[]){__VA_ARGS__})) + 1,           \
        .bump = (bump_pointer),                                 \
    })

// For an account that exists: checks its address with the bump that it stores.
static inline Status check_address(const Call *call, const Account *account, const Pda *pda) {
    Pubkey address;
    bool is_derived = sol_create_program_address(pda->seeds, pda->count, call->program_id, &address) == 0;
    REQUIRE_OF(account, is_derived && same_key(account->key, &address), ConstraintSeeds);
    return OK;
}

// For an account to be created: finds the canonical bump, and checks the address with it.
static inline Status check_canonical_address(const Call *call, const Account *account, const Pda *pda) {
    u64 seed_count = pda->count - 1;
    for (u64 i = 0; i < seed_count; i++) {
        if (pda->seeds[i].length > MAX_SEED_LENGTH) panic("a seed is longer than 32 bytes");
    }
    Pubkey address;
    if (sol_try_find_program_address(pda->seeds, seed_count, call->program_id, &address, pda->bump) != 0) {
        panic("the seeds derive no address");
    }
    REQUIRE_OF(account, same_key(account->key, &address), ConstraintSeeds);
    return OK;
}
