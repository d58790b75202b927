"""Who trains and who witnesses in a round, and how many witnesses make a quorum."""

from dataclasses import dataclass
from enum import StrEnum
from hashlib import sha256

from chain_client.protocol.state import MAX_WITNESSES, CoordinatorConfig, Round, WitnessProof

_SHUFFLE_ROUNDS = 90


class Committee(StrEnum):
    TieBreaker = "TieBreaker"
    Verifier = "Verifier"
    Trainer = "Trainer"


def shuffled_position(index: int, count: int, seed: bytes) -> int:
    """Where the swap-or-not shuffle of `count` items puts one of them."""
    if not 0 <= index < count:
        raise IndexError(f"index {index} of {count}")
    for number in range(_SHUFFLE_ROUNDS):
        salted = seed + bytes([number])
        pivot = int.from_bytes(sha256(salted).digest()[:8], "little") % count
        partner = (pivot - index) % count
        block, bit = divmod(max(index, partner), 256)
        coins = sha256(salted + block.to_bytes(4, "little")).digest()
        if coins[bit // 8] >> bit % 8 & 1:
            index = partner
    return index


@dataclass(frozen=True)
class Selection:
    """One round's two independent draws, over the indices of the epoch list."""

    clients: int
    random_seed: int
    witness_nodes: int
    verification_percent: int = 0
    tie_breakers: int = 0

    def __post_init__(self) -> None:
        if max(self.tie_breakers, self.witness_nodes) > self.clients or self.verification_percent > 100:
            raise ValueError("invalid committee selection")

    @classmethod
    def of(cls, config: CoordinatorConfig, round: Round) -> "Selection":
        return cls(
            round.clients_len,
            round.random_seed,
            config.witness_nodes,
            config.verification_percent,
            round.tie_breaker_tasks,
        )

    def committee_position(self, index: int) -> int:
        return self._position(index, b"committee")

    def committee(self, index: int) -> Committee:
        verifiers = (self.clients - self.tie_breakers) * self.verification_percent // 100
        if self.tie_breakers + verifiers == 0:  # the usual case needs no shuffle
            return Committee.Trainer
        position = self.committee_position(index)
        if position < self.tie_breakers:
            return Committee.TieBreaker
        return Committee.Verifier if position < self.tie_breakers + verifiers else Committee.Trainer

    def witness_proof(self, index: int) -> WitnessProof:
        position = self._position(index, b"witness")
        return WitnessProof(position, index, int(position < (self.witness_nodes or MAX_WITNESSES)))

    def _position(self, index: int, draw: bytes) -> int:
        hashed_seed = sha256(self.random_seed.to_bytes(8, "little")).digest()
        return shuffled_position(index, self.clients, sha256(hashed_seed + draw).digest())


def quorum(witness_nodes: int, submitted: int) -> int:
    """The votes that carry a decision. With `witness_nodes` 0 it follows the witnesses that arrived."""
    witnesses = witness_nodes or submitted
    return max(witnesses, 1) if witnesses < 3 else 2 * witnesses // 3
