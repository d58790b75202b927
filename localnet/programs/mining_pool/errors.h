#pragma once

#include "runtime/errors.h"

DEFINE_ERROR(6000, ParamsCollateralAmountIsTooLarge, "The deposit would take the pool past its cap");
DEFINE_ERROR(6001, ParamsRedeemableAmountIsTooLarge, "The claim is more than is left of the lender's share");
DEFINE_ERROR(6002, ParamsMetadataLengthIsTooLarge, "The metadata is longer than 400 bytes");
DEFINE_ERROR(6003, PoolClaimingEnabledIsTrue, "Claiming is already enabled");
DEFINE_ERROR(6004, PoolClaimingEnabledIsFalse, "Claiming is not enabled yet");
DEFINE_ERROR(6005, PoolFreezeIsTrue, "The pool is frozen");
DEFINE_ERROR(6006, PoolTotalDepositedCollateralAmountIsZero, "Nobody has deposited, so nobody has a share");
