// The Authorization account: a grantor's permission, named by a scope, for a grantee and its delegates.
#pragma once

#include "runtime/prelude.h"

static const AccountType AUTHORIZATION = {&AUTHORIZER_ID, DISCRIMINATOR(0x0344a8f3c3a8204b)};

static const Pubkey ANYONE = {};

// Borsh, in this order. The account is exactly as large as its encoding.
typedef struct {
    u8 bump;
    Pubkey grantor;
    Pubkey grantee;
    Slice scope;
    bool active;
    Slice delegates;  // of Pubkey
    i64 grantor_update_unix_timestamp;
} Authorization;

static inline u64 authorization_size(u64 scope_length, u64 delegate_count) {
    constexpr u64 EMPTY_SIZE = 90;
    return EMPTY_SIZE + scope_length + delegate_count * sizeof(Pubkey);
}

// The scope and the delegates stay in the account's data.
static inline Status take_authorization(Call *call, Account **account, Authorization *authorization) {
    Reader fields;
    TRY(take_typed(call, "authorization", &AUTHORIZATION, account));
    open_for_reading(*account, &fields);
    READ(&fields, authorization->bump);
    READ(&fields, authorization->grantor);
    READ(&fields, authorization->grantee);
    read_bytes(&fields, &authorization->scope);
    authorization->active = read_bool(&fields);
    read_vector(&fields, sizeof(Pubkey), &authorization->delegates);
    READ(&fields, authorization->grantor_update_unix_timestamp);
    REQUIRE_OF(*account, !fields.failed, AccountDidNotDeserialize);
    return OK;
}

static inline void store_authorization(Account *account, const Authorization *authorization) {
    Writer fields;
    open_for_writing(account, &AUTHORIZATION, &fields);
    WRITE(&fields, authorization->bump);
    WRITE(&fields, authorization->grantor);
    WRITE(&fields, authorization->grantee);
    write_bytes(&fields, authorization->scope);
    WRITE(&fields, authorization->active);
    write_vector(&fields, sizeof(Pubkey), authorization->delegates);
    WRITE(&fields, authorization->grantor_update_unix_timestamp);
}

static inline bool allows(const Authorization *authorization, const Pubkey *grantor, const Pubkey *user,
                          const Slice *scope) {
    if (!authorization->active) return false;
    if (!same_key(&authorization->grantor, grantor)) return false;
    if (!same_bytes(authorization->scope, *scope)) return false;
    if (same_key(&authorization->grantee, &ANYONE) || same_key(&authorization->grantee, user)) return true;

    const Pubkey *delegates = authorization->delegates.start;
    for (u64 i = 0; i < authorization->delegates.length; i++) {
        if (same_key(&delegates[i], user)) return true;
    }
    return false;
}
