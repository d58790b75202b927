// The Clock and Rent sysvars.
#pragma once

#include "runtime/arithmetic.h"

static inline i64 unix_timestamp(void) {
    Clock clock;
    sol_get_clock_sysvar(&clock);
    return clock.unix_timestamp;
}

static inline u64 rent_exempt_minimum(u32 size) {
    constexpr u32 ACCOUNT_OVERHEAD = 128;
    constexpr f64 ONE_YEAR = 0x3ff0000000000000, TWO_YEARS = 0x4000000000000000;

    Rent rent;
    sol_get_rent_sysvar(&rent);
    u64 per_year = multiply(rent.lamports_per_byte_year, add_u32(size, ACCOUNT_OVERHEAD));
    if (rent.exemption_threshold == ONE_YEAR) return per_year;
    if (rent.exemption_threshold == TWO_YEARS) return multiply(per_year, 2);
    panic("the rent exemption threshold is neither one year nor two");
}
