"""The Merkle root that a witness submits. The chain stores it and checks nothing."""

from collections.abc import Sequence
from hashlib import sha256


def merkle_levels(items: Sequence[bytes]) -> list[list[bytes]]:
    """From the leaves up to the root. An unpaired node is paired with itself."""
    levels = [[sha256(b"\0" + item).digest() for item in items]]
    while len(level := levels[-1]) > 1:
        pairs = zip(level[::2], [*level[1::2], level[-1]], strict=False)
        levels.append([sha256(b"\1" + left + right).digest() for left, right in pairs])
    return levels


def merkle_root(items: Sequence[bytes]) -> bytes:
    return merkle_levels(items)[-1][0] if items else bytes(32)
