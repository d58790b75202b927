// The Bloom filters in which witnesses say whom they heard from. The witness picks the keys.
#pragma once

#include "coordinator/state/run.h"

// FNV-1a with the key as its offset basis. The multiplication wraps on purpose.
static inline u64 keyed_hash(u64 key, const Hash *item) {
    constexpr u64 FNV_PRIME = 0x100000001b3;
    u64 hash = key;
#pragma unroll  // a health check runs this 256 times
    for (u64 i = 0; i < sizeof item->bytes; i++) hash = (hash ^ item->bytes[i]) * FNV_PRIME;
    return hash;
}

static inline bool bloom_contains(const Bloom *bloom, const Hash *item) {
    for (u64 i = 0; i < COUNT(bloom->keys); i++) {
        u64 bit = keyed_hash(bloom->keys[i], item) % (COUNT(bloom->bits) * 64);
        if ((bloom->bits[bit / 64] >> bit % 64 & 1) == 0) return false;
    }
    return true;
}
