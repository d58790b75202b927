"""The witnesses' Bloom filter: 1024 bits and 8 keys, hashed with FNV-1a."""

import random
from collections.abc import Iterable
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


def random_keys(source: random.Random) -> tuple[int, ...]:
    """Keys that differ in their low ten bits, since two that agree there set the same bit."""
    return tuple(source.sample(range(BITS), KEYS))
