// Arithmetic that aborts on overflow, as Psyche's programs do.
#pragma once

#include "runtime/log.h"

static inline u64 min(u64 a, u64 b) { return a < b ? a : b; }

static inline u64 max(u64 a, u64 b) { return a > b ? a : b; }

static inline u64 add_within(u64 a, u64 b, u64 limit) {
    if (b > limit - a) panic("an addition overflowed");
    return a + b;
}

static inline u16 add_u16(u16 a, u16 b) { return (u16)add_within(a, b, U16_MAX); }

static inline u32 add_u32(u32 a, u32 b) { return (u32)add_within(a, b, U32_MAX); }

static inline u64 add_u64(u64 a, u64 b) { return add_within(a, b, U64_MAX); }

static inline u64 subtract(u64 a, u64 b) {
    if (b > a) panic("a subtraction overflowed");
    return a - b;
}

// The sBPF VM has no 128-bit product, so the overflow is found from 32-bit halves.
static inline u64 multiply(u64 a, u32 b) {
    u64 upper = (a >> 32) * b + ((a & U32_MAX) * b >> 32);
    if (upper > U32_MAX) panic("a multiplication overflowed");
    return a * b;
}

static inline u64 divide(u64 a, u64 b) {
    if (b == 0) panic("a division by zero");
    return a / b;
}

// a * b / divisor, rounded down, through a 128-bit product.
static inline u64 multiply_divide(u64 a, u64 b, u64 divisor) {
    u64 a_low = a & U32_MAX, a_high = a >> 32, b_low = b & U32_MAX, b_high = b >> 32;
    u64 middle = a_high * b_low + (a_low * b_low >> 32);
    u64 other_middle = a_low * b_high + (middle & U32_MAX);
    u64 upper = a_high * b_high + (middle >> 32) + (other_middle >> 32);
    u64 lower = a * b;
    if (upper >= divisor) panic("a quotient overflowed");

    // Long division. `upper` is the remainder, and the quotient enters `lower` as the dividend leaves it.
    for (u32 bit = 0; bit < 64; bit++) {
        bool carries = upper >> 63;
        upper = upper << 1 | lower >> 63;
        lower <<= 1;
        if (carries || upper >= divisor) {
            upper -= divisor;
            lower |= 1;
        }
    }
    return lower;
}
