// SHA-256.
#pragma once

#include "runtime/syscalls.h"

// Hashes the slices, joined, into `*hash`.
#define SHA256(hash, ...)                              \
    do {                                               \
        const Slice parts_[] = {__VA_ARGS__};          \
        sol_sha256(parts_, COUNT(parts_), (hash));     \
    } while (false)

// The first eight bytes, as a little-endian number.
static inline u64 leading_u64(const Hash *hash) {
    u64 number;
    __builtin_memcpy(&number, hash->bytes, sizeof number);
    return number;
}
