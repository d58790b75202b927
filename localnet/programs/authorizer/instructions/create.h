// authorization_create: makes an authorization, inactive and with no delegates.
//
// Arguments: grantee (key), scope (bytes, at most 32)
// Accounts:  payer (signer, writable), grantor (signer), authorization (writable), system_program
#pragma once

#include "authorizer/authorization.h"

static Status handle_create(Call *call) {
    Authorization authorization = {};
    READ(&call->arguments, authorization.grantee);
    read_bytes(&call->arguments, &authorization.scope);

    Account *payer, *grantor, *account;
    TRY(take_signer(call, "payer", &payer));
    TRY(take_signer(call, "grantor", &grantor));
    TRY(take_account(call, "authorization", &account));
    TRY(take_system_program(call));

    COPY(authorization.grantor, *grantor->key);
    Pda pda = PDA(&authorization.bump, TEXT("Authorization"), BYTES_OF(authorization.grantor),
                  BYTES_OF(authorization.grantee), authorization.scope);
    TRY(create_pda(call, payer, account, (u32)authorization_size(authorization.scope.length, 0), &pda));
    store_authorization(account, &authorization);
    return OK;
}
