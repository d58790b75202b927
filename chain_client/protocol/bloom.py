"""The witnesses' Bloom filter: 1024 bits and 8 keys, hashed with FNV-1a."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

KEYS = 8
WORDS = 16
BITS = 64 * WORDS
_FNV_PRIME = 0x100000001B3


def _bit(key: int, item: bytes) -> int:
    # Only the low ten bits of the 64-bit hash are used, and they depend on no higher ones.
    state = key % BITS
    for byte in item:
        state = (state ^ byte) * _FNV_PRIME % BITS
    return state


@dataclass(frozen=True)
class Bloom:
    keys: tuple[int, ...] = (0,) * KEYS
    bits: tuple[int, ...] = (0,) * WORDS

    @classmethod
    def of(cls, items: Iterable[bytes], keys: tuple[int, ...]) -> "Bloom":
        words = [0] * WORDS
        for bit in {_bit(key, item) for item in items for key in keys}:
            words[bit // 64] |= 1 << bit % 64
        return cls(keys, tuple(words))

    def __contains__(self, item: bytes) -> bool:
        return all(self.bits[(bit := _bit(key, item)) // 64] >> bit % 64 & 1 for key in self.keys)


def holders(blooms: Sequence[Bloom], items: Sequence[bytes]) -> list[int]:
    """For each 32-byte item, a mask of the filters that contain it.

    A full round asks 32 filters about 256 items, which takes half a second one at a time.
    """
    import numpy as np  # commands that only decode an account start faster without it

    if not blooms or not items:
        return [0] * len(items)
    keys = np.array([[key % BITS for key in bloom.keys] for bloom in blooms], np.uint16)
    states = np.tile(keys, (len(items), 1, 1))  # [item, filter, key]; wrapping at 16 bits keeps the low ten
    for column in np.frombuffer(b"".join(items), np.uint8).reshape(len(items), -1).T:
        states ^= column[:, None, None]
        states *= _FNV_PRIME % BITS
    bits = np.unpackbits(np.array([b.bits for b in blooms], "<u8").view(np.uint8), axis=1, bitorder="little")
    contained = bits[np.arange(len(blooms))[:, None], states % BITS].all(axis=2)
    return [
        int.from_bytes(row.tobytes(), "little") for row in np.packbits(contained, axis=1, bitorder="little")
    ]


def random_keys(source: random.Random) -> tuple[int, ...]:
    """Keys that differ in their low ten bits, since two that agree there set the same bit."""
    return tuple(source.sample(range(BITS), KEYS))
