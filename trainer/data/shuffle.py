"""Psyche's seeded shuffles, which decide what tokens a sample number refers to.

They reproduce Rust's `rand` 0.9 over ChaCha8, draw for draw. Both are Fisher-Yates, one step after another,
but a dataset has too many samples for a Python loop, so steps that cannot affect each other are vectorized.
"""

import numpy as np
from numpy.typing import NDArray

from trainer.errors import TrainerError

MAX_SHUFFLED = 1 << 28  # samples, at four bytes each

_WORD = 1 << 32
_GROUPED_BELOW = 1 << 16  # from here on, no two ranges' product fits a word
_BLOCKS_AT_ONCE = 8192
_SWAPS_AT_ONCE = 8192
_DRAWS_AT_ONCE = 512
_COLUMNS = ((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15))
_DIAGONALS = ((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14))

Words = NDArray[np.uint32]


class ChaCha8:
    """The keystream for a 32-byte key and a zero nonce, as 32-bit words."""

    def __init__(self, seed: bytes) -> None:
        self._start = np.zeros((16, _BLOCKS_AT_ONCE), dtype=np.uint32)  # a column for each block
        self._start[:12] = np.frombuffer(b"expand 32-byte k" + seed, dtype="<u4")[:, None]
        self._start[12] = np.arange(_BLOCKS_AT_ONCE)  # the counter, which never reaches its second word
        self._unused: Words = np.empty(0, np.uint32)

    def peek(self, count: int) -> Words:
        while len(self._unused) < count:
            self._unused = np.concatenate([self._unused, self._next_blocks()])
        return self._unused[:count]

    def below(self, bounds: Words) -> NDArray[np.int64]:
        """A draw under each bound, in turn: the high half of a word times the bound.

        When the low half is near overflowing, a second word decides the carry, and shifts all later draws.
        """
        words, margins = self.peek(2 * len(bounds)), -bounds
        takes_two = np.zeros(len(bounds), bool)
        done = shift = 0
        while done < len(bounds):
            end = min(done + _DRAWS_AT_ONCE, len(bounds))
            lows = words[done + shift : end + shift] * bounds[done:end]
            if (near := (lows > margins[done:end]).tobytes().find(1)) < 0:
                done = end
            else:
                takes_two[done + near] = True
                done, shift = done + near + 1, shift + 1
        self._unused = self._unused[done + shift :]
        firsts = np.arange(len(bounds)) + np.cumsum(takes_two) - takes_two
        wide = bounds.astype(np.uint64)
        carries = (words[firsts + 1] * wide >> 32) * takes_two
        return np.asarray((words[firsts] * wide + carries) >> 32, np.int64)

    def _next_blocks(self) -> Words:
        state = self._start.copy()
        for a, b, c, d in (_COLUMNS + _DIAGONALS) * 4:
            for total, term, mixed, turn in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
                state[total] += state[term]
                bits = state[mixed] ^ state[total]
                state[mixed] = bits << turn | bits >> (32 - turn)
        state += self._start
        self._start[12] += _BLOCKS_AT_ONCE
        return state.T.ravel()


def sample_order(length: int, seed: bytes) -> Words:
    """The shuffle of one source: entry i is the unshuffled position served as sample i."""
    order, stream = _identity(length), ChaCha8(seed)
    # At first one draw serves as many positions as their ranges' product allows.
    position, groups, products = 1, [], []
    while position < min(length, _GROUPED_BELOW):
        product, end = 1, position
        while product * (end + 1) < _WORD:
            end += 1
            product *= end
        groups.append(range(position, min(end, length)))
        products.append(product)
        position = end
    for group, draw in zip(groups, stream.below(np.array(products, np.uint32)).tolist(), strict=True):
        for i in group:
            draw, j = divmod(draw, i + 1)
            order[i], order[j] = order[j], order[i]
    for first in range(position, length, _SWAPS_AT_ONCE):
        _swap_down(order, np.arange(first, min(first + _SWAPS_AT_ONCE, length)), stream)
    return order


def mix_order(length: int, seed: bytes) -> Words:
    """The shuffle of a weighted mix: from the end, one draw a position."""
    order, stream = _identity(length), ChaCha8(seed)
    for first in range(length - 1, 0, -_SWAPS_AT_ONCE):
        _swap_down(order, np.arange(first, max(first - _SWAPS_AT_ONCE, 0), -1), stream)
    return order


def _identity(length: int) -> Words:
    if length > MAX_SHUFFLED:
        raise TrainerError(
            f"{length:,} samples are too many to shuffle, and the limit is {MAX_SHUFFLED:,}: "
            "use fewer files, or shuffle them beforehand"
        )
    return np.arange(length, dtype=np.uint32)


def _swap_down(order: Words, places: NDArray[np.int64], stream: ChaCha8) -> None:
    """Swap each of these consecutive places, in turn, with a random one that is no later."""
    partners = stream.below((places + 1).astype(np.uint32))
    touched = np.sort(np.concatenate([places, partners]).astype(np.uint32))
    shared = touched[1:][touched[1:] == touched[:-1]]
    is_shared = np.zeros(1 << 16, bool)  # by the low bits: a false positive only takes the slow path
    is_shared[shared & 0xFFFF] = True
    conflicting = is_shared[places & 0xFFFF] | is_shared[partners & 0xFFFF]
    one, other = places[~conflicting], partners[~conflicting]
    order[one], order[other] = order[other], order[one]
    for i, j in zip(places[conflicting].tolist(), partners[conflicting].tolist(), strict=True):
        order[i], order[j] = order[j], order[i]
