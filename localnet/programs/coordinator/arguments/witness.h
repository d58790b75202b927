// A witness and its metadata, from Borsh.
#pragma once

#include "coordinator/state/run.h"

static inline void read_witness(Reader *reader, Witness *witness) {
    ZERO(*witness);
    READ(reader, witness->proof.position);
    READ(reader, witness->proof.index);
    READ(reader, witness->proof.witness);
    READ(reader, witness->participant_bloom);
    READ(reader, witness->broadcast_bloom);
    READ(reader, witness->broadcast_merkle);
}

// The metadata is for those who read transactions, and is not stored. It must still decode: no float may be
// NaN, even in a list's unused slot.
static inline void skip_witness_metadata(Reader *reader) {
    constexpr u64 EVAL_SLOTS = 8, EVAL_NAME_SIZE = 32, PROMPT_SLOTS = 16;

    take(reader, sizeof(u32));  // step
    read_f32(reader);           // tokens a second
    read_f32(reader);           // bandwidth
    read_f32(reader);           // loss
    for (u64 i = 0; i < EVAL_SLOTS; i++) {
        take(reader, EVAL_NAME_SIZE);
        read_f32(reader);
    }
    take(reader, sizeof(u64));                 // number of evals
    take(reader, PROMPT_SLOTS * sizeof(i32));  // prompt results
    take(reader, sizeof(u64));                 // number of prompt results
    take(reader, sizeof(u8));                  // prompt index
    read_f32(reader);                          // efficiency
}
