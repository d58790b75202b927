// authorization_close: deletes an inactive authorization. `spill` gets all its rent, the grantee's too.
//
// Accounts: grantor (signer), spill (writable), authorization (writable), system_program
#pragma once

#include "authorizer/authorization.h"
#include "authorizer/errors.h"

// How long a grantee has to clear its delegates, and so take back the rent that it paid for them.
constexpr i64 GRACE_PERIOD = 30 * 24 * 60 * 60;

static inline bool is_in_grace_period(const Authorization *authorization) {
    i64 updated = authorization->grantor_update_unix_timestamp;
    i64 end = updated > I64_MAX - GRACE_PERIOD ? I64_MAX : updated + GRACE_PERIOD;
    return authorization->delegates.length > 0 && unix_timestamp() < end;
}

static Status handle_close(Call *call) {
    Account *grantor, *spill, *account;
    Authorization authorization;
    TRY(take_signer(call, "grantor", &grantor));
    TRY(take_system_account(call, "spill", &spill));
    TRY(take_authorization(call, &account, &authorization));
    TRY(take_system_program(call));

    TRY(check_writable(spill));
    TRY(check_writable(account));
    REQUIRE_OF(account, same_key(&authorization.grantor, grantor->key), ConstraintRaw);

    REQUIRE(!authorization.active, AuthorizationActiveIsTrue);
    REQUIRE(!is_in_grace_period(&authorization), AuthorizationClosingConditionsNotReachedYet);
    close_account(account, spill);
    return OK;
}
