"""From the scores of a peer's results to a verdict on the peer.

A score runs from -1 to 1. It is about 0 for a result that owes nothing to its batch. The auditor scores its
own result of each round too, which shows what honest work earns on this model at this stage.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

ROUNDS = 10  # audited rounds in one verdict

# Chosen on the demo's model. benchmarks/audit.py measures them.
_PASS_SCORE = 0.25
_SHARE_OF_OWN = 0.5  # early in training honest work scores less, and the threshold falls with our own score
_LEAST_OWN = 0.1  # below this the audit cannot recognise even our own work


class Scores(NamedTuple):
    peer: float
    own: float


class Verdict(StrEnum):
    PASSED = "passed"
    SUSPECT = "suspect"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class AuditResult:
    verdict: Verdict
    scores: Scores  # the means


@dataclass
class PeerScores:
    """The evidence on one peer. No round counts twice, so a long run is not tested again at every step."""

    rounds: list[Scores] = field(default_factory=list)

    def add(self, scores: Scores) -> AuditResult | None:
        """Every `ROUNDS` rounds there is a verdict, and the evidence starts afresh."""
        self.rounds.append(scores)
        if len(self.rounds) < ROUNDS:
            return None
        means = Scores(*map(fmean, zip(*self.rounds, strict=True)))
        self.rounds.clear()
        return AuditResult(_judge(means), means)


def margin(agree: int, disagree: int) -> float:
    """The score of a result whose coefficients voted so."""
    return (agree - disagree) / max(1, agree + disagree)


def _judge(means: Scores) -> Verdict:
    if means.own < _LEAST_OWN:
        return Verdict.INCONCLUSIVE
    return Verdict.SUSPECT if means.peer < min(_PASS_SCORE, _SHARE_OF_OWN * means.own) else Verdict.PASSED
