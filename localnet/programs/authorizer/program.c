// The authorizer: who may do what, such as join a run. Unaudited, and for local networks only.

#include "authorizer/instructions/close.h"
#include "authorizer/instructions/create.h"
#include "authorizer/instructions/grantee_update.h"
#include "authorizer/instructions/grantor_update.h"
#include "runtime/entrypoint.h"

static Status dispatch(Call *call, u64 discriminator) {
    REQUIRE(same_key(call->program_id, &AUTHORIZER_ID), DeclaredProgramIdMismatch);
    HANDLE(0x149dc4b3e7df6d66, "AuthorizationCreate", handle_create);
    HANDLE(0x1d7441a161bd3af9, "AuthorizationGrantorUpdate", handle_grantor_update);
    HANDLE(0xba6f7fc75990c143, "AuthorizationGranteeUpdate", handle_grantee_update);
    HANDLE(0x81d0f820c8855717, "AuthorizationClose", handle_close);
    return fail(&InstructionFallbackNotFound);
}
