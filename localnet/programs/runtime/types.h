// Basic types and macros. There is no C library, and so no standard header.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;
typedef int i32;
typedef long i64;

// The sBPF VM has no floating point. A float is carried as its IEEE 754 bits.
typedef u32 f32;
typedef u64 f64;

constexpr u16 U16_MAX = 0xffff;
constexpr u32 U32_MAX = 0xffffffff;
constexpr u64 U64_MAX = 0xffffffffffffffff;
constexpr i64 I64_MAX = 0x7fffffffffffffff;

typedef struct {
    u8 bytes[32];
} Pubkey;

typedef struct {
    u8 bytes[32];
} Hash;

// Borrowed bytes. Syscalls take lists in this shape too, and then `length` counts the items.
typedef struct {
    const void *start;
    u64 length;
} Slice;

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define BYTES_OF(value) ((Slice){(const void *)&(value), sizeof(value)})
#define TEXT(literal) ((Slice){"" literal, sizeof(literal) - 1})

// Anchor's eight-byte tag of an instruction or account type, written in the order of its bytes.
#define DISCRIMINATOR(hex) __builtin_bswap64(hex)

#define ASSERT_SIZE(type, size) static_assert(sizeof(type) == (size))
#define ASSERT_OFFSET(type, field, offset) static_assert(__builtin_offsetof(type, field) == (offset))
