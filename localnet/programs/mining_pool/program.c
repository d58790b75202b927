// The mining pool: lenders deposit one token, and share whatever is paid back in another.
// Unaudited, and for local networks only.

#include "mining_pool/instructions/lender_claim.h"
#include "mining_pool/instructions/lender_create.h"
#include "mining_pool/instructions/lender_deposit.h"
#include "mining_pool/instructions/pool_claimable.h"
#include "mining_pool/instructions/pool_create.h"
#include "mining_pool/instructions/pool_extract.h"
#include "mining_pool/instructions/pool_update.h"
#include "runtime/entrypoint.h"

static Status dispatch(Call *call, u64 discriminator) {
    REQUIRE(same_key(call->program_id, &MINING_POOL_ID), DeclaredProgramIdMismatch);
    HANDLE(0x37971be088f7c7eb, "PoolCreate", handle_pool_create);
    HANDLE(0x0869e8e20c4849e9, "PoolUpdate", handle_pool_update);
    HANDLE(0x0b24f76900d4a5be, "PoolExtract", handle_pool_extract);
    HANDLE(0xf37276714be84629, "PoolClaimable", handle_pool_claimable);
    HANDLE(0x0a59d7447cb67c6f, "LenderCreate", handle_lender_create);
    HANDLE(0x978327dd1ca08686, "LenderDeposit", handle_lender_deposit);
    HANDLE(0x58e94874803f8cc9, "LenderClaim", handle_lender_claim);
    return fail(&InstructionFallbackNotFound);
}
