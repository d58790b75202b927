"""What a round's witnesses say: who took part, and which result counts for a batch."""

from collections import Counter
from collections.abc import Sequence
from hashlib import sha256

from chain_client.protocol.bloom import Bloom


def participant_key(signer: bytes) -> bytes:
    return sha256(signer).digest()


def health_score(participant_filters: Sequence[Bloom], signer: bytes) -> int:
    key = participant_key(signer)
    return sum(key in bloom for bloom in participant_filters)


def elect(commitments: Sequence[bytes], broadcast_filters: Sequence[Bloom], quorum: int) -> int | None:
    """The winner's place in `commitments`. A witness votes for the first it holds; the last wins a tie."""
    votes = [0] * len(commitments)
    for bloom in broadcast_filters:
        choice = next((place for place, commitment in enumerate(commitments) if commitment in bloom), None)
        if choice is not None:
            votes[choice] += 1
    return max(
        (place for place, count in enumerate(votes) if count >= quorum),
        key=lambda place: (votes[place], place),
        default=None,
    )


def outvoted(mine: bytes, claims: Sequence[bytes | None]) -> bool:
    """Whether another value wins even if all the silent side with us. A tie goes to the lowest index."""
    return Counter(claim or mine for claim in claims).most_common(1)[0][0] != mine
