"""What a witness holds, and what a round's witnesses decide: who took part, and which results count."""

from collections import Counter
from collections.abc import Iterable, Sequence
from hashlib import sha256

from chain_client.protocol.bloom import Bloom


def participant_key(signer: bytes) -> bytes:
    return sha256(signer).digest()


def stamped(keys: tuple[int, ...], step: int) -> tuple[int, ...]:
    """Keys that set the same bits, and name the witness's round in their unused upper halves."""
    return tuple(step << 32 | key % 2**32 for key in keys)


def is_late(bloom: Bloom, step: int) -> bool:
    """Whether a filter stored in the round of `step` was made for another, which the chain cannot tell."""
    stamps = {key >> 32 for key in bloom.keys}
    return len(stamps) == 1 and stamps.isdisjoint({0, step})


def health_score(participant_filters: Sequence[Bloom], signer: bytes) -> int:
    key = participant_key(signer)
    return sum(key in bloom for bloom in participant_filters)


def elect(holders: Sequence[int], quorum: int) -> int | None:
    """The place of the winning commitment, given for each a mask of the witnesses whose filters hold it.

    A witness votes for the first that it holds, and the last wins a tie.
    """
    votes, voted = [], 0
    for mask in holders:
        votes.append((mask & ~voted).bit_count())
        voted |= mask
    return max(
        (place for place, count in enumerate(votes) if count >= quorum),
        key=lambda place: (votes[place], place),
        default=None,
    )


def plurality(claims: Iterable[bytes | None]) -> bytes | None:
    """The commonest claim. A tie goes to the first in `claims`."""
    counts = Counter(filter(None, claims))
    return max(counts, key=counts.__getitem__, default=None)


def merkle_levels(items: Sequence[bytes]) -> list[list[bytes]]:
    """From the leaves up to the root. An unpaired node is paired with itself."""
    levels = [[sha256(b"\0" + item).digest() for item in items]]
    while len(level := levels[-1]) > 1:
        pairs = zip(level[::2], [*level[1::2], level[-1]], strict=False)
        levels.append([sha256(b"\1" + left + right).digest() for left, right in pairs])
    return levels


def merkle_root(items: Sequence[bytes]) -> bytes:
    return merkle_levels(items)[-1][0] if items else bytes(32)
