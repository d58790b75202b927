"""What every source of training data offers."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from trainer.errors import TrainerError

IGNORED = -100  # a label that is left out of the loss
ENDLESS = sys.maxsize  # the length of a source that has no end, or does not tell it
MAX_BATCH_TOKENS = 1 << 28


@dataclass(frozen=True, eq=False)
class Batch:
    """Arrays of shape [samples, seq_len]. Position t predicts the label at t + 1."""

    input_ids: NDArray[np.int32]
    labels: NDArray[np.int32] | None = None  # the inputs, when absent
    position_ids: NDArray[np.int32] | None = None  # 0, 1, 2, ... when absent
    sequence_lengths: Sequence[Sequence[int]] | None = None  # of the documents packed into each sample

    def __len__(self) -> int:
        return len(self.input_ids)

    def targets(self) -> NDArray[np.int32]:
        """What each position predicts."""
        labels = self.input_ids if self.labels is None else self.labels
        targets = np.full(labels.shape, IGNORED, dtype=np.int32)
        targets[:, :-1] = labels[:, 1:]
        return targets


class Samples(Protocol):
    def __len__(self) -> int: ...

    def read(self, first: int, last: int) -> Batch:
        """Samples `first` to `last`, both included. May block."""
        ...


class Zeros:
    """Upstream's dummy data, for trying out a network."""

    def __init__(self, seq_len: int) -> None:
        self._seq_len = seq_len

    def __len__(self) -> int:
        return ENDLESS

    def read(self, first: int, last: int) -> Batch:
        require_range(first, last, self._seq_len, ENDLESS, "the dummy data")
        return Batch(np.zeros((last - first + 1, self._seq_len), np.int32))


def require_range(first: int, last: int, seq_len: int, length: int, source: str) -> None:
    if not 0 <= first <= last < length:
        raise TrainerError(
            f"samples {first} to {last} were asked for, but {source} holds {length}: "
            "add data or shorten the run"
        )
    if (last - first + 1) * seq_len > MAX_BATCH_TOKENS:
        raise TrainerError(
            f"samples {first} to {last} are over {MAX_BATCH_TOKENS:,} tokens, too many to read at once: "
            "shorten the sequence length or the batch"
        )
