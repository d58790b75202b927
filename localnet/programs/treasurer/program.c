// The treasurer: owns a run, and pays a token's base unit for each point earned in it.
// Unaudited, and for local networks only.

#include "runtime/entrypoint.h"
#include "treasurer/instructions/participant_claim.h"
#include "treasurer/instructions/participant_create.h"
#include "treasurer/instructions/run_create.h"
#include "treasurer/instructions/run_update.h"

static Status dispatch(Call *call, u64 discriminator) {
    REQUIRE(same_key(call->program_id, &TREASURER_ID), DeclaredProgramIdMismatch);
    HANDLE(0xc638a3f70e3aa7fd, "RunCreate", handle_run_create);
    HANDLE(0x33562e740d42149d, "RunUpdate", handle_run_update);
    HANDLE(0x32b18e2875b046b5, "ParticipantCreate", handle_participant_create);
    HANDLE(0xa096e8563b6bad26, "ParticipantClaim", handle_participant_claim);
    return fail(&InstructionFallbackNotFound);
}
