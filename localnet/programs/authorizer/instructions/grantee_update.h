// authorization_grantee_update: empties the list of delegates if asked, then appends. Duplicates are kept.
//
// Arguments: delegates_clear (bool), delegates_added (vector of keys)
// Accounts:  payer (signer, writable), grantee (signer), authorization (writable), system_program
#pragma once

#include "authorizer/authorization.h"

static Status handle_grantee_update(Call *call) {
    Slice added;
    bool clear = read_bool(&call->arguments);
    read_vector(&call->arguments, sizeof(Pubkey), &added);

    Account *payer, *grantee, *account;
    Authorization authorization;
    TRY(take_signer(call, "payer", &payer));
    TRY(take_signer(call, "grantee", &grantee));
    TRY(take_authorization(call, &account, &authorization));
    TRY(take_system_program(call));

    u64 kept = clear ? 0 : authorization.delegates.length;
    u64 count = kept + added.length;
    TRY(check_writable(payer));
    TRY(resize_account(call, payer, account, authorization_size(authorization.scope.length, count)));
    REQUIRE_OF(account, same_key(&authorization.grantee, grantee->key), ConstraintRaw);

    // The list lies in the account's data, which now has room for it to grow in place.
    Pubkey *delegates = (Pubkey *)authorization.delegates.start;
    copy_bytes(&delegates[kept], (Slice){added.start, added.length * sizeof(Pubkey)});
    authorization.delegates.length = count;
    store_authorization(account, &authorization);
    return OK;
}
