"""Upstream's seeded shuffles, which decide the tokens that a sample number names.

They reproduce Rust's `rand` 0.9 over ChaCha8, draw for draw.
"""

from array import array
from collections.abc import Iterator
from itertools import count

import numpy as np
from numpy.typing import NDArray

from trainer.errors import TrainerError

_WORD = 1 << 32
_BLOCKS_AT_ONCE = 1024
_COLUMNS = ((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15))
_DIAGONALS = ((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14))


def chacha8_words(seed: bytes) -> Iterator[int]:
    """The keystream for a 32-byte key and a zero nonce, as 32-bit words."""
    start = np.zeros((16, _BLOCKS_AT_ONCE), dtype=np.uint32)  # a column for each block
    start[:12] = np.frombuffer(b"expand 32-byte k" + seed, dtype="<u4")[:, None]
    for first in count(0, _BLOCKS_AT_ONCE):
        start[13], start[12] = np.divmod(np.arange(first, first + _BLOCKS_AT_ONCE), _WORD)
        state = start.copy()
        for a, b, c, d in (_COLUMNS + _DIAGONALS) * 4:
            for total, term, mixed, turn in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
                state[total] += state[term]
                bits = state[mixed] ^ state[total]
                state[mixed] = bits << turn | bits >> (32 - turn)
        yield from (state + start).T.ravel().tolist()


def sample_order(length: int, seed: bytes) -> NDArray[np.int64]:
    """The shuffle of one source: entry i is the unshuffled position served as sample i."""
    order, words = _identity(length), chacha8_words(seed)
    position = 1
    while position < length:
        # One draw serves as many positions as their ranges' product allows.
        product, end = 1, position
        while product * (end + 1) < _WORD:
            end += 1
            product *= end
        draw = _below(product, words)
        for i in range(position, min(end, length)):
            draw, j = divmod(draw, i + 1)
            order[i], order[j] = order[j], order[i]
        position = end
    return np.frombuffer(order, dtype=np.int64)


def mix_order(length: int, seed: bytes) -> NDArray[np.int64]:
    """The shuffle of a weighted mix: Fisher-Yates from the end, one draw a position."""
    order, words = _identity(length), chacha8_words(seed)
    for i in range(length - 1, 0, -1):
        j = _below(i + 1, words)
        order[i], order[j] = order[j], order[i]
    return np.frombuffer(order, dtype=np.int64)


def _identity(length: int) -> "array[int]":
    if length >= _WORD - 1:
        raise TrainerError(f"{length:,} samples are too many to shuffle: split the data or do not shuffle it")
    return array("q", range(length))


def _below(bound: int, words: Iterator[int]) -> int:
    high, low = divmod(next(words) * bound, _WORD)
    if low > _WORD - bound and low + next(words) * bound // _WORD >= _WORD:
        return high + 1
    return high
