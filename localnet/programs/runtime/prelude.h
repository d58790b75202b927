// The whole runtime except the entrypoint. A program's headers get it through their state headers.
#pragma once

#include "runtime/hash.h"
#include "runtime/lifecycle.h"
#include "runtime/token_program.h"
