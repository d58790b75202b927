// The batch size, which ramps from `start` to `end` over the run's first tokens.
//
// Psyche and its clients compute start + (end - start) * (tokens / warmup_tokens) in doubles and round
// halves up. Exact arithmetic gives a different answer at some halves, and one such difference shifts every
// later sample number. So this follows the doubles through each of their roundings, in integers.
#pragma once

#include "coordinator/state/run.h"

constexpr i64 PRECISION = 53;

// A positive double: mantissa * 2^exponent, where the mantissa has exactly PRECISION bits.
typedef struct {
    u64 mantissa;
    i64 exponent;
} Double;

static inline u64 power_of_two(i64 exponent) { return (u64)1 << exponent; }

static inline i64 bit_length(u64 value) {
    i64 length = 0;
    for (; value != 0; value >>= 1) length++;
    return length;
}

// Sets `result` to the double nearest to value * 2^exponent. A tie goes to the even mantissa.
//
// A value too wide for 64 bits can be cut short: keep at least PRECISION + 2 bits, and set the lowest if
// anything was cut, so that it is not mistaken for a tie.
static inline void round_to_double(u64 value, i64 exponent, Double *result) {
    i64 excess = bit_length(value) - PRECISION;
    if (excess <= 0) {
        *result = (Double){value << -excess, exponent + excess};
        return;
    }
    u64 kept = value >> excess, dropped = value % power_of_two(excess), half = power_of_two(excess - 1);
    if (dropped > half || (dropped == half && kept % 2 == 1)) kept++;
    bool carried = kept == power_of_two(PRECISION);
    *result = (Double){kept >> carried, exponent + excess + carried};
}

static inline void divide_doubles(const Double *dividend, const Double *divisor, Double *result) {
    constexpr i64 FRACTION_BITS = PRECISION + 2;
    u64 quotient = 0, remainder = dividend->mantissa;
    for (i64 bit = 0; bit <= FRACTION_BITS; bit++) {
        bool fits = remainder >= divisor->mantissa;
        quotient = quotient * 2 + fits;
        remainder = (fits ? remainder - divisor->mantissa : remainder) * 2;
    }
    i64 exponent = dividend->exponent - divisor->exponent - FRACTION_BITS;
    round_to_double(quotient | (remainder != 0), exponent, result);
}

static inline void multiply_double(Double *value, u16 factor) {
    // The product has up to 69 bits. Cutting as many as the factor has beyond 8 leaves room.
    i64 cut = bit_length(factor >> 8);
    u64 lower = value->mantissa % power_of_two(cut) * factor;
    u64 upper = (value->mantissa >> cut) * factor + (lower >> cut);
    round_to_double(upper | (lower % power_of_two(cut) != 0), value->exponent + cut, value);
}

// `value` is below 2^16, as is `term`, which is at least 1.
static inline void add_to_double(Double *value, u16 term) {
    // Line both up so that the larger has 62 bits.
    i64 magnitude = value->exponent + PRECISION;
    i64 exponent = (magnitude > bit_length(term) ? magnitude : bit_length(term)) - 62;
    i64 cut = exponent - value->exponent;
    u64 aligned = 1;  // all that is left if every bit is cut
    if (cut <= 0) {
        aligned = value->mantissa << -cut;
    } else if (cut < PRECISION) {
        aligned = value->mantissa >> cut | (value->mantissa % power_of_two(cut) != 0);
    }
    round_to_double(((u64)term << -exponent) + aligned, exponent, value);
}

// `value` is from 1 to 2^16.
static inline u16 round_half_up(const Double *value) {
    return (u16)((value->mantissa + power_of_two(-value->exponent - 1)) >> -value->exponent);
}

[[gnu::noinline]] static u16 batch_size(const Run *run, const Round *round) {
    u16 start = run->config.global_batch_size_start, end = run->config.global_batch_size_end;
    u64 tokens = multiply(round->data_index, run->model.max_seq_len);
    if (tokens >= run->config.global_batch_size_warmup_tokens) return end;
    if (tokens == 0 || start == end) return start;

    Double done, total, size;
    round_to_double(tokens, 0, &done);
    round_to_double(run->config.global_batch_size_warmup_tokens, 0, &total);
    divide_doubles(&done, &total, &size);
    multiply_double(&size, end - start);
    add_to_double(&size, start);
    return round_half_up(&size);
}
