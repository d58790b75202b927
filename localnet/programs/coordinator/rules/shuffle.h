// The swap-or-not shuffle of Ethereum's beacon chain, which places one index without placing the rest.
#pragma once

#include "runtime/prelude.h"

constexpr u8 SHUFFLE_ROUNDS = 90;

static inline u64 shuffled_position(u64 index, u64 count, const Hash *seed) {
    if (index >= count) panic("the index is outside the shuffle");
    u64 position = index;
    for (u8 round = 0; round < SHUFFLE_ROUNDS; round++) {
        Hash hash;
        SHA256(&hash, BYTES_OF(*seed), BYTES_OF(round));
        u64 pivot = leading_u64(&hash) % count;
        u64 partner = (pivot + count - position) % count;

        // Both ends of a pair must read the same bit of the hash, so the higher one selects it.
        u64 bit = max(position, partner);
        u32 block = (u32)(bit / 256);
        SHA256(&hash, BYTES_OF(*seed), BYTES_OF(round), BYTES_OF(block));
        if (hash.bytes[bit % 256 / 8] >> bit % 8 & 1) position = partner;
    }
    return position;
}
