"""What every source of training data offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

IGNORED = -100  # a label that is left out of the loss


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
