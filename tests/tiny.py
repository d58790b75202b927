"""Tiny random models and token files, written without importing torch."""

from pathlib import Path

import numpy as np

from trainer.data import Batch, token_bytes
from trainer.models.random_init import write_llama as write_llama


def write_tokens(folder, tokens, *, vocab=256, name="000.ds"):
    """One token file from integers or bytes. Returns the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    np.array(list(tokens), dtype=f"<u{token_bytes(vocab)}").tofile(folder / name)
    return folder


def text_tokens():
    """About 450 kB of English from the standard library, to use as byte tokens."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics)).encode()


def random_batch(samples, seq_len, *, vocab=256, seed=0):
    return Batch(np.random.default_rng(seed).integers(0, vocab, (samples, seq_len), dtype=np.int32))
