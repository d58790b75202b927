"""Chart series from witnesses' reports. The chain checks no report, so none is trusted on its own."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import median, median_low
from typing import Any

from chain_client.observe.dashboard.tx_index import WitnessReport

MAX_POINTS = 600
MAX_EVALS = 16
_EVALS_PER_SIGNER = 8  # the most that one witness can carry
_MAX_EVAL_STEPS = 8 * MAX_POINTS  # scores change slowly, so a sample is enough
_NEIGHBOURS = 8  # steps on either side
_FACTOR = 3
_FIRST_REPORTS = 64
# Both ends are excluded. Zero is what a client reports before it knows, and an untrained model's loss is 12.
_VALID_RANGES = {"loss": (0, 100), "tokens_per_sec": (0, 1e12), "bandwidth_per_sec": (-1, 1e12)}

Votes = dict[int, dict[str, float]]  # by step, and then by signer


def charts(reports: Sequence[WitnessReport], last_step: int) -> dict[str, Any]:
    """`reports` are oldest first. A series has an entry for each `step`, with None where nothing is known."""
    first_step = _first_step(reports, last_step)
    reports = [report for report in reports if first_step <= report.step <= last_step]
    steps = sorted({report.step for report in reports})
    width = _stride(len(steps), MAX_POINTS)
    groups = [steps[start : start + width] for start in range(0, len(steps), width)]
    return {
        "steps_per_point": width,
        "step": [group[-1] for group in groups],
        **{name: _series(_metric_votes(reports, name), groups) for name in _VALID_RANGES},
        "evals": [{"name": name, **_series(votes, groups)} for name, votes in _eval_votes(reports)],
    }


def signers(reports: Iterable[WitnessReport]) -> list[dict[str, Any]]:
    """How many witnesses each signer has landed, and what its last one reported."""
    counts, last = Counter[str](), {}
    for report in reports:
        counts[report.signer] += 1
        last[report.signer] = report
    return [
        {"wallet": wallet, "witnesses": counts[wallet], "time": report.time, "step": report.step}
        | {"loss": report.loss, "efficiency": report.efficiency}
        for wallet, report in sorted(last.items())
    ]


def _stride(count: int, limit: int) -> int:
    """A power of two, so that points stay where they are as the run grows."""
    return 1 << (max(count - 1, 0) // limit).bit_length()


def _first_step(reports: Sequence[WitnessReport], last_step: int) -> int:
    """If the history begins in mid-run, a false report of a much earlier step must not stretch the axis."""
    first_steps = {report.signer: report.step for report in reversed(reports[:_FIRST_REPORTS])}
    consensus = median_low(first_steps.values()) if len(first_steps) > 2 else 0
    return consensus - _FIRST_REPORTS if consensus <= last_step else 0


def _metric_votes(reports: Iterable[WitnessReport], name: str) -> Votes:
    low, high = _VALID_RANGES[name]
    votes: Votes = defaultdict(dict)
    for report in reports:
        if (value := getattr(report, name)) is not None and low < value < high:
            votes[report.step][report.signer] = value
    return votes


def _eval_votes(reports: Sequence[WitnessReport]) -> Iterator[tuple[str, Votes]]:
    """Only each signer's most frequent names count, so invented names cannot displace the real ones."""
    steps = sorted({report.step for report in reports if report.evals != "{}"})
    sampled = {*steps[:: _stride(len(steps), _MAX_EVAL_STEPS)], *steps[-1:]}
    scored = [(report, json.loads(report.evals)) for report in reports if report.step in sampled]
    named: dict[str, Counter[str]] = defaultdict(Counter)
    for report, scores in scored:
        named[report.signer].update(scores.keys())
    backers = Counter(name for names in named.values() for name, _ in names.most_common(_EVALS_PER_SIGNER))
    for name, _ in sorted(backers.most_common(MAX_EVALS), key=lambda entry: (-entry[1], entry[0])):
        votes: Votes = defaultdict(dict)
        for report, scores in scored:
            if name in scores:
                votes[report.step][report.signer] = scores[name]
        yield name, votes


def _series(votes: Votes, groups: Iterable[Sequence[int]]) -> dict[str, list[float | None]]:
    """Each group's median, with its extremes, so that a spike survives downsampling."""
    consensus = dict(_consensus(votes))
    values = [[consensus[step] for step in group if step in consensus] for group in groups]
    return {
        key: [float(f"{pick(some):.6g}") if some else None for some in values]
        for key, pick in (("value", median), ("low", min), ("high", max))
    }


def _consensus(votes: Votes) -> Iterator[tuple[int, float]]:
    """Each step's median. With under three votes, they must be close to each other or to nearby steps."""
    steps = sorted(votes)
    by_step = [list(votes[step].values()) for step in steps]
    for block, positions in groupby(range(len(steps)), key=lambda position: position // _NEIGHBOURS):
        around = by_step[max(block - 1, 0) * _NEIGHBOURS : (block + 2) * _NEIGHBOURS]
        typical = median_low(value for values in around for value in values)
        for position in positions:
            values = by_step[position]
            if len(values) == 1 or (len(values) == 2 and not _are_close(*values)):
                nearest = min(values, key=lambda value: abs(value - typical))
                values = [nearest] if _are_close(nearest, typical) else []
            if values:
                yield steps[position], median(values)


def _are_close(one: float, other: float) -> bool:
    # Scores run from 0 to 1, where ratios mean little.
    return abs(one - other) <= max(1, (_FACTOR - 1) * min(one, other))
