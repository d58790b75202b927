// authorization_grantor_update: turns the permission on or off, and records when, even if nothing changed.
//
// Arguments: active (bool)
// Accounts:  grantor (signer), authorization (writable)
#pragma once

#include "authorizer/authorization.h"

static Status handle_grantor_update(Call *call) {
    bool active = read_bool(&call->arguments);

    Account *grantor, *account;
    Authorization authorization;
    TRY(take_signer(call, "grantor", &grantor));
    TRY(take_authorization(call, &account, &authorization));

    TRY(check_writable(account));
    REQUIRE_OF(account, same_key(&authorization.grantor, grantor->key), ConstraintRaw);

    authorization.active = active;
    authorization.grantor_update_unix_timestamp = unix_timestamp();
    store_authorization(account, &authorization);
    return OK;
}
