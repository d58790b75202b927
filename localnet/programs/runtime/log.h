// The transaction's log.
#pragma once

#include "runtime/syscalls.h"

// Logs the parts as one line, cut at 256 bytes.
#define LOG(...) log_parts((const char *[]){__VA_ARGS__, nullptr})

[[gnu::noinline]] static void log_parts(const char *const *parts) {
    char line[256];
    u64 length = 0;
    for (; *parts; parts++) {
        for (const char *at = *parts; *at && length < sizeof line; at++) line[length++] = *at;
    }
    sol_log_(line, length);
}

static inline void log_number(const char *label, u64 number) {
    char digits[sizeof "18446744073709551615"];
    char *first = &digits[sizeof digits - 1];
    *first = '\0';
    do {
        *--first = (char)('0' + number % 10);
        number /= 10;
    } while (number != 0);
    LOG(label, first);
}

// Fails the transaction with no error number, where a Rust program would panic.
[[noreturn, gnu::noinline]] static void panic(const char *reason) {
    LOG("Aborted: ", reason);
    abort();
}
