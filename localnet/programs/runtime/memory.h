// Copying, clearing and comparing bytes, through syscalls: about ten compute units for up to 2,500 bytes.
#pragma once

#include "runtime/syscalls.h"

// Nothing allocates, so a program may use the whole heap as one buffer.
#define HEAP ((u8 *)0x300000000)
constexpr u64 HEAP_SIZE = 32 * 1024;

// The two ranges may overlap.
static inline void copy_bytes(void *to, Slice from) { sol_memmove_(to, from.start, from.length); }

static inline void zero_bytes(void *start, u64 size) { sol_memset_(start, 0, size); }

// Unlike assignment and `= {}`, these cover padding too, and compile at any size.
#define ZERO(value) zero_bytes(&(value), sizeof(value))
#define COPY(to, from)                             \
    do {                                           \
        static_assert(sizeof(to) == sizeof(from)); \
        copy_bytes(&(to), BYTES_OF(from));         \
    } while (false)

static inline bool same_bytes(Slice left, Slice right) {
    if (left.length != right.length) return false;
    i32 order;
    sol_memcmp_(left.start, right.start, left.length, &order);
    return order == 0;
}

static inline bool same_key(const Pubkey *left, const Pubkey *right) {
    return same_bytes(BYTES_OF(*left), BYTES_OF(*right));
}

// Fills a fixed-size string: the text, cut to fit, then zeros.
static inline void store_text(char *field, u64 capacity, Slice text) {
    zero_bytes(field, capacity);
    copy_bytes(field, (Slice){text.start, text.length < capacity ? text.length : capacity});
}
