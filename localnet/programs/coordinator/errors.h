// The names and numbers are Psyche's. The gaps are errors that none of its instructions can return.
#pragma once

#include "runtime/errors.h"

DEFINE_ERROR(6000, UpdateConfigFinished, "A finished run cannot be updated");
DEFINE_ERROR(6001, UpdateConfigNotHalted, "Pause the run before changing this");
DEFINE_ERROR(6002, CoordinatorAccountIncorrectSize, "The coordinator account must be 119160 bytes");
DEFINE_ERROR(6003, ClientsFull, "The roster already holds 256 clients");
DEFINE_ERROR(6004, ConfigSanityCheckFailed, "The run's configuration is missing or breaks a rule");
DEFINE_ERROR(6005, ModelSanityCheckFailed, "The run's model is missing or breaks a rule, or its step is 0");
DEFINE_ERROR(6007, SignerNotAClient, "The signer is not one of the run's clients");
DEFINE_ERROR(6008, SignerMismatch, "The identity names a key other than the signer's");
DEFINE_ERROR(6009, CloseCoordinatorNotHalted, "Pause the run before closing it");
DEFINE_ERROR(6011, CoordinatorErrorInvalidWitness, "The proof does not elect the signer in this round");
DEFINE_ERROR(6012, CoordinatorErrorInvalidRunState, "The run's state does not allow this");
DEFINE_ERROR(6013, CoordinatorErrorDuplicateWitness, "The signer has already witnessed this round");
DEFINE_ERROR(6014, CoordinatorErrorInvalidHealthCheck, "The client is healthy, or it is too early to tell");
DEFINE_ERROR(6015, CoordinatorErrorHalted, "The run is paused, finished or not yet started");
DEFINE_ERROR(6017, CoordinatorErrorWitnessesFull, "The round already holds 32 witnesses");
DEFINE_ERROR(6018, CoordinatorErrorCannotResume, "Only a paused run can resume");
DEFINE_ERROR(6020, CoordinatorErrorInvalidCommitteeSelection, "No committee fits this round's clients");
DEFINE_ERROR(6021, CoordinatorErrorInvalidCommitteeProof, "The proof does not match the previous round");
DEFINE_ERROR(6022, MoreClientsThanBatches, "The roster already holds a client for each sample of a batch");
