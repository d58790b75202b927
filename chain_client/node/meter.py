"""The figures that a witness reports, measured over the last few rounds."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from chain_client.protocol.state import WitnessMetadata

_WINDOW_ROUNDS = 8


@dataclass
class _Interval:
    began: float
    tokens: int = 0
    downloaded: int = 0
    training_seconds: float = 0.0


class Meter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._intervals = deque([_Interval(clock())], maxlen=_WINDOW_ROUNDS)
        self._loss = math.inf  # upstream's mark for "none yet"

    def begin_round(self, height: int) -> None:
        if height == 0:
            self._intervals.clear()
        self._intervals.append(_Interval(self._clock()))

    def trained(self, loss: float, seconds: float) -> None:
        self._loss = loss
        self._intervals[-1].training_seconds += seconds

    def held_result(self, tokens: int) -> None:
        """Anyone's: the speed that a witness reports is the whole run's, as upstream's is."""
        self._intervals[-1].tokens += tokens

    def downloaded(self, size: int) -> None:
        self._intervals[-1].downloaded += size

    def metadata(self, step: int) -> WitnessMetadata:
        seconds = max(self._clock() - self._intervals[0].began, 1e-6)
        return WitnessMetadata(
            step=step,
            tokens_per_sec=sum(interval.tokens for interval in self._intervals) / seconds,
            bandwidth_per_sec=sum(interval.downloaded for interval in self._intervals) / seconds,
            loss=self._loss,
            efficiency=min(sum(interval.training_seconds for interval in self._intervals) / seconds, 1.0),
        )
