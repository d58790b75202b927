// The whole runtime except the entrypoint. Each program includes this where it defines its accounts.
#pragma once

#include "runtime/hash.h"
#include "runtime/lifecycle.h"
#include "runtime/token_program.h"
