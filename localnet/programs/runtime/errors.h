// Failing as Anchor does: an error number for the runtime, and a log line that Anchor's clients parse.
//
// A function that can fail returns a Status. Any failure rolls the whole transaction back, so a handler
// may change state before its last check.
#pragma once

#include "runtime/log.h"

typedef enum [[nodiscard]] : u64 { OK = 0 } Status;  // any other value is an error number

typedef struct {
    u64 number;
    const char *description;
} Error;

#define DEFINE_ERROR(number, name, message) \
    static const Error name = {             \
        number, "Error Code: " #name ". Error Number: " #number ". Error Message: " message "."}

#define TRY(step)                          \
    do {                                   \
        Status status_ = (step);           \
        if (status_ != OK) return status_; \
    } while (false)

#define REQUIRE(condition, error)                \
    do {                                         \
        if (!(condition)) return fail(&(error)); \
    } while (false)

// Like REQUIRE, and the log names the account that failed.
#define REQUIRE_OF(account, condition, error)                                 \
    do {                                                                      \
        if (!(condition)) return fail_for_account((account)->name, &(error)); \
    } while (false)

static inline Status fail(const Error *error) {
    LOG("AnchorError occurred. ", error->description);
    return (Status)error->number;
}

static inline Status fail_for_account(const char *name, const Error *error) {
    const char *kind = error->number > U32_MAX ? "ProgramError" : "AnchorError";
    LOG(kind, " caused by account: ", name, ". ", error->description);
    return (Status)error->number;
}

// The names and numbers are Anchor's.
DEFINE_ERROR(101, InstructionFallbackNotFound, "The program has no such instruction");
DEFINE_ERROR(102, InstructionDidNotDeserialize, "The instruction's arguments do not decode");
DEFINE_ERROR(2000, ConstraintMut, "The account must be writable");
DEFINE_ERROR(2003, ConstraintRaw, "The account does not go with the signer or the other accounts");
DEFINE_ERROR(2004, ConstraintOwner, "The account must be owned by this program");
DEFINE_ERROR(2006, ConstraintSeeds, "The address is not the one that its seeds derive");
DEFINE_ERROR(2009, ConstraintAssociated, "This is not the associated token account for the owner and mint");
DEFINE_ERROR(2015, ConstraintTokenOwner, "The token account has another owner");
DEFINE_ERROR(3000, AccountDiscriminatorAlreadySet, "The account is already in use");
DEFINE_ERROR(3001, AccountDiscriminatorNotFound, "The account is too short to name its type");
DEFINE_ERROR(3002, AccountDiscriminatorMismatch, "The account is of another type");
DEFINE_ERROR(3003, AccountDidNotDeserialize, "The account's data does not decode");
DEFINE_ERROR(3005, AccountNotEnoughKeys, "The instruction lists too few accounts");
DEFINE_ERROR(3007, AccountOwnedByWrongProgram, "The account belongs to another program");
DEFINE_ERROR(3008, InvalidProgramId, "This is not the program that the instruction needs");
DEFINE_ERROR(3009, InvalidProgramExecutable, "The program is not executable");
DEFINE_ERROR(3010, AccountNotSigner, "The account must sign");
DEFINE_ERROR(3011, AccountNotSystemOwned, "The account must be owned by the System program");
DEFINE_ERROR(3012, AccountNotInitialized, "The account does not exist");
DEFINE_ERROR(3016, AccountReallocExceedsLimit, "An account can grow by at most 10240 bytes at once");
DEFINE_ERROR(4100, DeclaredProgramIdMismatch, "The program is deployed at the wrong address");

// Solana's own errors, which fill a status's upper half.
DEFINE_ERROR(17179869184, InvalidAccountData, "The account's data is not of the kind expected");
DEFINE_ERROR(42949672960, UninitializedAccount, "The account has not been initialized");
