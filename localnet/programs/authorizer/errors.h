#pragma once

#include "runtime/errors.h"

DEFINE_ERROR(6000, AuthorizationActiveIsTrue, "Deactivate the authorization before closing it");
DEFINE_ERROR(6001, AuthorizationClosingConditionsNotReachedYet,
             "An authorization with delegates closes no sooner than 30 days after the grantor's last update");
