"""Whether a result came from one batch rather than from another.

All batches' gradients have much in common, so any recent result points along any of them. What only the
true batch explains is the difference: each coefficient that was sent votes for the gradient that is larger
in its direction. Chunks are scaled to one length first, so that no layer outvotes the rest.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.distro.chunking import Chunking
from trainer.distro.payload import TensorResult
from trainer.distro.tiles import iter_tiles
from trainer.distro.transform import dct, true_float32

_SHORTEST_CHUNK = 2.0**-60  # a chunk of zeros, such as unused tokens', stays zero


def support(gradient: Tensor, results: Sequence[TensorResult], chunking: Chunking) -> Tensor:
    """A float32 gradient's component along each sent coefficient: [results, chunks, kept], on the host."""
    indices = torch.from_numpy(np.concatenate([result.indices for result in results], 1, dtype=np.int64))
    signs = torch.from_numpy(np.sign(np.stack([result.values for result in results])))
    parts = []
    with true_float32([gradient]):
        for tile in iter_tiles({"": gradient.contiguous()}, {"": chunking}, len(results)):
            spectra = dct(tile.joined()).reshape(-1, chunking.size)
            sent = spectra.gather(1, indices[tile.pieces[0].chunks].to(gradient.device))
            parts.append((sent / spectra.norm(dim=1, keepdim=True).clamp_min(_SHORTEST_CHUNK)).cpu())
    return torch.cat(parts).view(-1, len(results), chunking.kept).transpose(0, 1) * signs


def count_votes(supports: Iterable[tuple[Tensor, Tensor]]) -> list[list[int]]:
    """From two gradients' `support` for each tensor, each result's votes for the first and for the second."""
    votes = [
        torch.stack([(one > other).sum((1, 2)), (one < other).sum((1, 2))], 1) for one, other in supports
    ]
    return torch.stack(votes).sum(0).tolist() if votes else []
