"""Mapping a sample number to the position of its tokens, by Psyche's rules. No I/O."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from trainer.data.shuffle import MAX_SHUFFLED, mix_order, sample_order
from trainer.errors import TrainerError

_LANE = 4096  # entries


class FileIndex:
    """Samples stored one after another in files. No sample spans two files.

    As in Psyche, more than `margin` bytes must follow a sample in its file: none for local files, one
    token's for HTTP. So a file of exactly three samples yields two.
    """

    def __init__(
        self, file_sizes: Sequence[int], sample_bytes: int, *, margin: int = 0, seed: bytes | None = None
    ) -> None:
        counts = (max(0, (size - margin - 1) // sample_bytes) for size in file_sizes)
        self._starts = list(accumulate(counts, initial=0))
        self._sample_bytes = sample_bytes
        self._order = None if seed is None else sample_order(len(self), seed)

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, sample: int) -> tuple[int, int]:
        """The file's number and the byte offset in it."""
        position = sample if self._order is None else int(self._order[sample])
        file = bisect_right(self._starts, position) - 1
        return file, (position - self._starts[file]) * self._sample_bytes


class MixIndex:
    """As many entries as the sources have samples. Each goes to the source that is furthest behind its share.

    A source that has run out starts again.
    """

    def __init__(self, weights: Sequence[float], sizes: Sequence[int], seed: bytes | None = None) -> None:
        *_, total = accumulate(weights, initial=0.0)  # sum() compensates for rounding, and Psyche does not
        if not 0 < total < float("inf") or min(weights) < 0:
            raise TrainerError("a mix's weights must be finite, not negative, and not all zero")
        self._sizes, self._length = sizes, sum(sizes)
        if self._length > MAX_SHUFFLED:
            raise TrainerError(
                f"{self._length:,} samples are too many to mix, and the limit is {MAX_SHUFFLED:,}: "
                "use fewer files, or mix them beforehand"
            )
        self._sources = [source for source, size in enumerate(sizes) if size]
        shares = np.array([weights[source] / total for source in self._sources])
        self._picks, self._drawn = _assign_sources(shares, self._length)
        self._order = None if seed is None else mix_order(self._length, seed)

    def __len__(self) -> int:
        return self._length

    def locate(self, sample: int) -> tuple[int, int]:
        """The source's number, and the sample's number within that source."""
        lane, place = divmod(sample if self._order is None else int(self._order[sample]), _LANE)
        pick = self._picks[place, lane]
        earlier = int(self._drawn[lane, pick]) + int(np.count_nonzero(self._picks[:place, lane] == pick))
        source = self._sources[pick]
        return source, earlier % self._sizes[source]


def _assign_sources(
    shares: NDArray[np.float64], length: int
) -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
    """Each entry's source, as [place, lane], and how often each source was drawn before each lane.

    An entry depends on the counts so far, but a small error in them soon corrects itself. So the entries are
    cut into lanes, which are computed together from guessed counts. A lane is recomputed until it starts from
    the counts that the previous lane ended with, which makes the result exact however bad the guess.
    """
    firsts = np.arange(0, length, _LANE, dtype=np.float64)
    # The share of an empty source is divided equally among the others.
    drawn = np.floor(np.outer(firsts, shares + max(1 - shares.sum(), 0) / len(shares)))
    drawn[:, shares.argmax()] += firsts - drawn.sum(axis=1)
    ends, picks = drawn.copy(), np.empty((min(_LANE, length), len(firsts)), np.uint8)
    stale = np.arange(len(firsts))
    while len(stale):
        counts, starts, rows = drawn[stale], firsts[stale, None], np.arange(len(stale)) * len(shares)
        for place in range(len(picks)):
            chosen = (np.maximum(starts + place, 1) * shares - counts).argmax(axis=1)  # the lowest, in a tie
            counts.ravel()[rows + chosen] += 1
            picks[place, stale] = chosen
        ends[stale] = counts
        stale = np.flatnonzero((drawn[1:] != ends[:-1]).any(axis=1)) + 1
        drawn[stale] = ends[stale - 1]
    return picks, drawn
