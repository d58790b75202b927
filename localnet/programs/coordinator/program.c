// The coordinator: a run's members, rounds and witnesses. Unaudited, and for local networks only.
//
// An instruction that lists no accounts of its own takes the owner's or a user's, from accounts.h.

#include "coordinator/instructions/checkpoint.h"
#include "coordinator/instructions/free_coordinator.h"
#include "coordinator/instructions/health_check.h"
#include "coordinator/instructions/init_coordinator.h"
#include "coordinator/instructions/join_run.h"
#include "coordinator/instructions/set_future_epoch_rates.h"
#include "coordinator/instructions/set_paused.h"
#include "coordinator/instructions/tick.h"
#include "coordinator/instructions/update.h"
#include "coordinator/instructions/update_client_version.h"
#include "coordinator/instructions/warmup_witness.h"
#include "coordinator/instructions/witness.h"
#include "runtime/entrypoint.h"

static Status dispatch(Call *call, u64 discriminator) {
    REQUIRE(same_key(call->program_id, &COORDINATOR_ID), DeclaredProgramIdMismatch);
    HANDLE(0x14399449e8857a19, "InitCoordinator", handle_init_coordinator);
    HANDLE(0x59d8d7e5dff24a20, "FreeCoordinator", handle_free_coordinator);
    HANDLE(0xdbc858b09e3ffd7f, "Update", handle_update);
    HANDLE(0xc1152e3c33020dfb, "UpdateClientVersion", handle_update_client_version);
    HANDLE(0xef15a057c7c8b681, "SetFutureEpochRates", handle_set_future_epoch_rates);
    HANDLE(0x5b3c7dc0b0e1a6da, "SetPaused", handle_set_paused);
    HANDLE(0x48a07d666a86f64b, "JoinRun", handle_join_run);
    HANDLE(0x5c4f2c0865503f0f, "Tick", handle_tick);
    HANDLE(0xd5f495198edf1527, "Witness", handle_witness);
    HANDLE(0xd3e87ae83f16375e, "WarmupWitness", handle_warmup_witness);
    HANDLE(0x735a63a88a129d83, "HealthCheck", handle_health_check);
    HANDLE(0xd5c813ccf08fb8fc, "Checkpoint", handle_checkpoint);
    return fail(&InstructionFallbackNotFound);
}
