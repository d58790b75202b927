"""Dividing a batch between the data ranks, and each one's share into forward and backward passes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer.data import IGNORED, Batch
from trainer.models.packing import Document, is_packed, unpack

_MOST_PADDING = 1 / 8  # of the tokens that a pass may hold


@dataclass(frozen=True)
class Share:
    shapes: list[tuple[int, int]]  # each pass's rows and width
    inputs: bytes  # int32, the passes end to end
    targets: bytes


def divide(batch: Batch, ranks: int, micro_batch: int) -> list[Share]:
    """No pass holds more tokens than `micro_batch` whole samples do."""
    width = batch.input_ids.shape[1]
    if is_packed(batch):
        return [_padded(_group(hand, micro_batch * width)) for hand in _deal(unpack(batch), ranks)]
    shares = np.array_split(np.stack([batch.input_ids, batch.targets()], dtype=np.int32), ranks, axis=1)
    return [
        Share(
            [(min(micro_batch, len(inputs) - row), width) for row in range(0, len(inputs), micro_batch)],
            inputs.tobytes(),
            targets.tobytes(),
        )
        for inputs, targets in shares
    ]


def _deal(documents: Sequence[Document], ranks: int) -> list[list[Document]]:
    """The longest document left goes to the rank that has the fewest tokens."""
    hands: list[list[Document]] = [[] for _ in range(ranks)]
    held = [0] * ranks
    for document in sorted(documents, key=len, reverse=True):
        rank = held.index(min(held))
        hands[rank].append(document)
        held[rank] += len(document)
    return hands


def _group(longest_first: Sequence[Document], tokens: int) -> list[list[Document]]:
    passes: list[list[Document]] = []
    width = padding = 0
    for document in longest_first:
        padding += width - len(document)
        if not passes or (len(passes[-1]) + 1) * width > tokens or padding > _MOST_PADDING * tokens:
            passes.append([])
            width, padding = len(document), 0
        passes[-1].append(document)
    return passes


def _padded(passes: Sequence[Sequence[Document]]) -> Share:
    """The model is causal, so padding on the right changes nothing before it."""
    shapes, inputs, targets = [], [], []
    for documents in passes:
        shapes.append(shape := (len(documents), len(documents[0])))
        inputs.append(np.zeros(shape, np.int32))
        targets.append(np.full(shape, IGNORED, np.int32))
        for row, document in enumerate(documents):
            inputs[-1][row, : len(document)] = document.inputs
            targets[-1][row, : len(document)] = document.targets
    return Share(shapes, b"".join(map(bytes, inputs)), b"".join(map(bytes, targets)))
