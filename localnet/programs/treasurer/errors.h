#pragma once

#include "runtime/errors.h"

DEFINE_ERROR(6000, InvalidParameter, "The claim is more than the user's unclaimed points");
DEFINE_ERROR(6001, RunIdInvalidLength, "The run id is longer than 32 bytes");
