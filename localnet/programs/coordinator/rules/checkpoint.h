// Where a new client gets the model: from a repo, or from peers. Every change of kind keeps the repo.
#pragma once

#include "coordinator/state/model.h"

static inline bool is_p2p(const Checkpoint *checkpoint) {
    return checkpoint->kind == CHECKPOINT_P2P || checkpoint->kind == CHECKPOINT_P2P_GCS;
}

static inline void switch_to_p2p(Checkpoint *checkpoint) {
    if (checkpoint->kind == CHECKPOINT_HUB || checkpoint->kind == CHECKPOINT_DUMMY) {
        checkpoint->kind = CHECKPOINT_P2P;
    } else if (checkpoint->kind == CHECKPOINT_GCS) {
        checkpoint->kind = CHECKPOINT_P2P_GCS;
    }
}

static inline void switch_to_repo(Checkpoint *checkpoint) {
    if (checkpoint->kind == CHECKPOINT_P2P) {
        checkpoint->kind = CHECKPOINT_HUB;
    } else if (checkpoint->kind == CHECKPOINT_P2P_GCS) {
        checkpoint->kind = CHECKPOINT_GCS;
    }
}

// While peers hold the model, an upload to either service is recorded. Otherwise only one to the same
// service is. Anything else is ignored, without an error.
static inline void record_upload(Checkpoint *stored, const Checkpoint *upload) {
    if (upload->kind != CHECKPOINT_HUB && upload->kind != CHECKPOINT_GCS) return;
    if (is_p2p(stored)) {
        COPY(*stored, *upload);
        switch_to_p2p(stored);
    } else if (stored->kind == upload->kind) {
        COPY(*stored, *upload);
    }
}
