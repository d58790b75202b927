// Borsh, the encoding of instruction arguments and of small accounts.
//
// A Reader remembers its first error and never reads past its end, so a decoder reads field after field
// and its caller looks at `failed` once. Until then, the values read are not to be used.
#pragma once

#include "runtime/log.h"
#include "runtime/memory.h"
#include "runtime/utf8.h"

typedef struct {
    const u8 *at;
    u64 left;
    bool failed;
} Reader;

static inline void expect(Reader *reader, bool is_valid) {
    if (!is_valid) reader->failed = true;
}

// Steps over `size` bytes. Returns where they start, or null if there are not that many.
static inline const void *take(Reader *reader, u64 size) {
    expect(reader, size <= reader->left);
    if (reader->failed) return nullptr;
    const u8 *start = reader->at;
    reader->at += size;
    reader->left -= size;
    return start;
}

// Fills an integer, an array or a struct without padding, whose bytes in memory are its encoding.
#define READ(reader, value) read_into((reader), &(value), sizeof(value))

[[gnu::noinline]] static void read_into(Reader *reader, void *value, u64 size) {
    const void *start = take(reader, size);
    if (start) {
        copy_bytes(value, (Slice){start, size});
    } else {
        zero_bytes(value, size);
    }
}

// An enum's variant number, which may be at most `last`.
static inline u8 read_variant(Reader *reader, u32 last) {
    u8 variant;
    READ(reader, variant);
    expect(reader, variant <= last);
    return variant;
}

static inline bool read_bool(Reader *reader) { return read_variant(reader, true); }

// Whether an option's value follows.
static inline bool read_option(Reader *reader) { return read_bool(reader); }

// Reads an option of a value that READ can fill, and says whether it was there.
#define READ_OPTION(reader, value) (read_option(reader) && (READ((reader), (value)), true))

// Borsh refuses NaN, and allows infinity.
static inline f32 read_f32(Reader *reader) {
    f32 bits;
    READ(reader, bits);
    expect(reader, (bits & 0x7fffffff) <= 0x7f800000);
    return bits;
}

static inline f64 read_f64(Reader *reader) {
    f64 bits;
    READ(reader, bits);
    expect(reader, (bits & 0x7fffffffffffffff) <= 0x7ff0000000000000);
    return bits;
}

// A vector, left where it is. `length` counts its items.
static inline void read_vector(Reader *reader, u32 item_size, Slice *items) {
    u32 count;
    READ(reader, count);
    items->start = take(reader, (u64)count * item_size);
    items->length = items->start ? count : 0;
}

static inline void read_bytes(Reader *reader, Slice *bytes) { read_vector(reader, 1, bytes); }

static inline void read_string(Reader *reader, Slice *text) {
    read_bytes(reader, text);
    expect(reader, is_utf8(*text));
}

typedef struct {
    u8 *at;
    u64 left;
} Writer;

#define WRITE(writer, value) write_raw((writer), BYTES_OF(value))

static inline void write_raw(Writer *writer, Slice bytes) {
    if (bytes.length > writer->left) panic("the data does not fit its buffer");
    copy_bytes(writer->at, bytes);
    writer->at += bytes.length;
    writer->left -= bytes.length;
}

static inline void write_vector(Writer *writer, u32 item_size, Slice items) {
    u32 count = (u32)items.length;
    WRITE(writer, count);
    write_raw(writer, (Slice){items.start, (u64)count * item_size});
}

static inline void write_bytes(Writer *writer, Slice bytes) { write_vector(writer, 1, bytes); }
