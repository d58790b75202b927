"""The format of token files, local or remote: little-endian integers of two or four bytes, and no header."""

import numpy as np
from numpy.typing import NDArray

from trainer.errors import TrainerError

SUFFIXES = (".ds", ".bin", ".npy")
_NUMPY_MAGIC = b"\x93NUMPY"
HEADER_BYTES = len(_NUMPY_MAGIC)


def require_headerless(start: bytes, name: str) -> None:
    """Dolma's .npy files have no header. Skipping a real one would give other samples than Psyche's."""
    if start.startswith(_NUMPY_MAGIC):
        raise TrainerError(
            f"{name} has a NumPy header, which would be read as tokens: "
            "write it with array.tofile(), not numpy.save()"
        )


def decode_tokens(data: bytes, width: int, vocab_size: int, name: str) -> NDArray[np.int32]:
    tokens = np.frombuffer(data, dtype=f"<u{width}")
    if (largest := int(tokens.max())) >= vocab_size:
        raise TrainerError(
            f"{name} holds token {largest}, beyond the model's vocabulary of {vocab_size}: "
            f"tokenize with the model's tokenizer, at {width} bytes a token"
        )
    return tokens.astype(np.int32)
