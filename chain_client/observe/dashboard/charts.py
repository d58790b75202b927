"""From what witnesses claim to what the charts show. The chain checks no claim, so none is trusted alone."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import median, median_low
from typing import Any

from chain_client.observe.dashboard.tx_index import Claim

MOST_POINTS = 600
MOST_EVALS = 16
_EVALS_A_SIGNER = 8  # as many as one witness holds
_MOST_EVAL_STEPS = 8 * MOST_POINTS  # scores move slowly, so a sample will do
_NEIGHBOURS = 8  # steps on either side
_FACTOR = 3
_OPENING = 64  # witnesses
# Both ends are excluded. Zero is what a client reports before it knows, and an untrained model's loss is 12.
_POSSIBLE = {"loss": (0, 100), "tokens_per_sec": (0, 1e12), "bandwidth_per_sec": (-1, 1e12)}

Votes = dict[int, dict[str, float]]  # by step, and then by signer


def charts(claims: Sequence[Claim], last_step: int) -> dict[str, Any]:
    """`claims` are oldest first. A series has a place for each `step`, with None where nothing is known."""
    first_step = _first_step(claims, last_step)
    claims = [claim for claim in claims if first_step <= claim.step <= last_step]
    steps = sorted({claim.step for claim in claims})
    width = _stride(len(steps), MOST_POINTS)
    groups = [steps[start : start + width] for start in range(0, len(steps), width)]
    return {
        "steps_per_point": width,
        "step": [group[-1] for group in groups],
        **{name: _series(_figure_votes(claims, name), groups) for name in _POSSIBLE},
        "evals": [{"name": name, **_series(votes, groups)} for name, votes in _eval_votes(claims)],
    }


def signers(claims: Iterable[Claim]) -> list[dict[str, Any]]:
    """How many witnesses each has landed, and what its last one said."""
    counts, last = Counter[str](), {}
    for claim in claims:
        counts[claim.signer] += 1
        last[claim.signer] = claim
    return [
        {"wallet": wallet, "witnesses": counts[wallet], "time": claim.time, "step": claim.step}
        | {"loss": claim.loss, "efficiency": claim.efficiency}
        for wallet, claim in sorted(last.items())
    ]


def _stride(count: int, most: int) -> int:
    """A power of two, so that points stay where they are as the run grows."""
    return 1 << (max(count - 1, 0) // most).bit_length()


def _first_step(claims: Sequence[Claim], last_step: int) -> int:
    """Where a history begins in mid-run, a claim of a much earlier step would squeeze it into a corner."""
    opening = {claim.signer: claim.step for claim in reversed(claims[:_OPENING])}
    agreed = median_low(opening.values()) if len(opening) > 2 else 0
    return agreed - _OPENING if agreed <= last_step else 0


def _figure_votes(claims: Iterable[Claim], name: str) -> Votes:
    low, high = _POSSIBLE[name]
    votes: Votes = defaultdict(dict)
    for claim in claims:
        if (value := getattr(claim, name)) is not None and low < value < high:
            votes[claim.step][claim.signer] = value
    return votes


def _eval_votes(claims: Sequence[Claim]) -> Iterator[tuple[str, Votes]]:
    """A signer backs only its most frequent names, so one that invents names cannot crowd out the others'."""
    steps = sorted({claim.step for claim in claims if claim.evals != "{}"})
    sampled = {*steps[:: _stride(len(steps), _MOST_EVAL_STEPS)], *steps[-1:]}
    scored = [(claim, json.loads(claim.evals)) for claim in claims if claim.step in sampled]
    named: dict[str, Counter[str]] = defaultdict(Counter)
    for claim, scores in scored:
        named[claim.signer].update(scores.keys())
    backers = Counter(name for names in named.values() for name, _ in names.most_common(_EVALS_A_SIGNER))
    for name, _ in sorted(backers.most_common(MOST_EVALS), key=lambda entry: (-entry[1], entry[0])):
        votes: Votes = defaultdict(dict)
        for claim, scores in scored:
            if name in scores:
                votes[claim.step][claim.signer] = scores[name]
        yield name, votes


def _series(votes: Votes, groups: Iterable[Sequence[int]]) -> dict[str, list[float | None]]:
    """Each group's median, with its extremes, so that a spike survives downsampling."""
    agreed = dict(_agree(votes))
    values = [[agreed[step] for step in group if step in agreed] for group in groups]
    return {
        key: [float(f"{pick(some):.6g}") if some else None for some in values]
        for key, pick in (("value", median), ("low", min), ("high", max))
    }


def _agree(votes: Votes) -> Iterator[tuple[int, float]]:
    """The median of three or more. Two must bear each other out, or the steps around them must."""
    steps = sorted(votes)
    said = [list(votes[step].values()) for step in steps]
    for stretch, places in groupby(range(len(steps)), key=lambda place: place // _NEIGHBOURS):
        around = said[max(stretch - 1, 0) * _NEIGHBOURS : (stretch + 2) * _NEIGHBOURS]
        usual = median_low(value for values in around for value in values)
        for place in places:
            values = said[place]
            if len(values) == 1 or (len(values) == 2 and not _are_close(*values)):
                nearest = min(values, key=lambda value: abs(value - usual))
                values = [nearest] if _are_close(nearest, usual) else []
            if values:
                yield steps[place], median(values)


def _are_close(one: float, other: float) -> bool:
    # Scores run from 0 to 1, where ratios mean little.
    return abs(one - other) <= max(1, (_FACTOR - 1) * min(one, other))
