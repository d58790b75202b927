"""The whole history of a value, such as the loss, in bounded memory."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

MAX_POINTS = 512


class _Span(NamedTuple):
    first: int
    last: int
    total: float
    steps: int


@dataclass(frozen=True)
class DownsampledSeries:
    """Each point is the mean over `stride` steps. The stride doubles whenever there are too many points."""

    spans: tuple[_Span, ...] = ()
    stride: int = 1

    def plus(self, step: int, value: float) -> "DownsampledSeries":
        if not math.isfinite(value):
            return self
        spans, stride = self.spans, self.stride
        if spans and step <= spans[-1].last:  # the owner rewound the run
            spans = tuple(span for span in spans if span.last < step)
        spans = spans[:-1] + _merged((*spans[-1:], _Span(step, step, value, 1)), stride)
        while len(spans) > MAX_POINTS:
            stride *= 2
            spans = _merged(spans, stride)
        return DownsampledSeries(spans, stride)

    def by_step(self) -> dict[int, float]:
        """The first point is keyed by its first step, and the others by their last."""
        return {
            span.last if index else span.first: span.total / span.steps
            for index, span in enumerate(self.spans)
        }


def _merged(spans: tuple[_Span, ...], stride: int) -> tuple[_Span, ...]:
    groups = (list(group) for _, group in groupby(spans, lambda span: span.first // stride))
    return tuple(
        _Span(group[0].first, group[-1].last, sum(s.total for s in group), sum(s.steps for s in group))
        for group in groups
    )
