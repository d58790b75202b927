"""Where a sample number's tokens lie, by upstream's rules. No I/O."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from trainer.data.shuffle import mix_order, sample_order
from trainer.errors import TrainerError


class FileIndex:
    """Samples laid end to end in files, none across two.

    As upstream has it, more than `margin` bytes must follow a sample in its file: none for local files, one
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


def weighted_mix(
    weights: Sequence[float], sizes: Sequence[int], seed: bytes | None = None
) -> NDArray[np.int64]:
    """Rows of (source, its sample): each goes to the source that is furthest behind its share."""
    *_, total = accumulate(weights, initial=0.0)  # sum() compensates for rounding, and upstream does not
    if not 0 < total < float("inf") or min(weights) < 0:
        raise TrainerError("a mix's weights must be finite, not negative, and not all zero")
    shares = [weight / total for weight in weights]
    drawn = {source: 0 for source, size in enumerate(sizes) if size}
    entries = np.empty((sum(sizes), 2), dtype=np.int64)
    for i in range(len(entries)):
        _, negated = max((shares[source] * max(i, 1) - done, -source) for source, done in drawn.items())
        source = -negated  # the lowest wins a tie
        entries[i] = source, drawn[source] % sizes[source]
        drawn[source] += 1
    return entries if seed is None else entries[mix_order(len(entries), seed)]


def numbered_urls(template: str, start: int, count: int, width: int) -> list[str]:
    if template.count("{}") != 1:
        raise TrainerError(f"the URL template {template!r} must hold {{}} exactly once")
    return [template.replace("{}", str(number).zfill(width)) for number in range(start, start + count)]
