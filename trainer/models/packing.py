"""Separating the documents that are packed into a sample.

Each becomes a row of its own. A mask would do for plain attention, but not for a recurrence or a convolution,
and it rules out the fused attention kernels.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainer.data import IGNORED, Batch
from trainer.errors import TrainerError


@dataclass(frozen=True, eq=False)
class Document:
    inputs: NDArray[np.int32]
    targets: NDArray[np.int32]  # the last is the next document's first label, as in Psyche

    def __len__(self) -> int:
        return len(self.inputs)


def is_packed(batch: Batch) -> bool:
    return batch.sequence_lengths is not None or batch.position_ids is not None


def unpack(batch: Batch) -> list[Document]:
    """The batch's documents, each cut after its last target. A document with no target is skipped."""
    documents = []
    for row, (inputs, targets) in enumerate(zip(batch.input_ids, batch.targets(), strict=True)):
        start = 0
        for end in _ends(batch, row):
            if len(wanted := np.flatnonzero(targets[start:end] != IGNORED)):
                span = slice(start, start + wanted[-1] + 1)
                if batch.position_ids is not None and (np.diff(batch.position_ids[row, span]) != 1).any():
                    raise TrainerError(
                        "a sample's position_ids jump inside one of the documents that its sequence_lengths "
                        "give: correct the run's data"
                    )
                documents.append(Document(inputs[span], targets[span]))
            start = end
    return documents


def _ends(batch: Batch, row: int) -> list[int]:
    width = batch.input_ids.shape[1]
    if batch.sequence_lengths is not None:
        lengths = batch.sequence_lengths[row]
        if sum(lengths) != width or min(lengths) < 0:
            raise TrainerError(
                f"a sample's sequence_lengths do not add up to {width} tokens: correct the run's data"
            )
        return list(np.cumsum(lengths))
    if batch.position_ids is not None:
        return [*np.flatnonzero(np.diff(batch.position_ids[row]) != 1) + 1, width]
    return [width]
