// UTF-8 as strict as Rust's strings: no overlong forms, no surrogates, nothing past U+10FFFF.
#pragma once

#include "runtime/types.h"

static inline bool is_utf8(Slice text) {
    static const u32 SMALLEST[] = {0, 0x80, 0x800, 0x10000};  // by number of continuation bytes

    const u8 *at = text.start, *end = at + text.length;
    while (at < end) {
        u32 lead = *at++;
        if (lead < 0x80) continue;
        if (lead < 0xc0 || lead >= 0xf8) return false;

        u64 continuations = lead < 0xe0 ? 1 : lead < 0xf0 ? 2 : 3;
        u32 code_point = lead & (0x3fu >> continuations);
        for (u64 i = 0; i < continuations; i++) {
            if (at == end || (*at & 0xc0) != 0x80) return false;
            code_point = code_point << 6 | (*at++ & 0x3f);
        }
        bool is_surrogate = code_point >= 0xd800 && code_point <= 0xdfff;
        if (code_point < SMALLEST[continuations] || code_point > 0x10ffff || is_surrogate) return false;
    }
    return true;
}
