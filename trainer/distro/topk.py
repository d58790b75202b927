"""Exact top-k of many short rows, with ties broken the same way on every device."""

import numpy as np
import torch
from torch import Tensor

WIDE_KEY_TYPES = ("cuda",)  # whose topk compares all 64 bits: MPS narrows them to 32


def top_k(magnitudes: Tensor, k: int) -> Tensor:
    """Positions of the k largest in each row of non-negative float32: [rows, n] -> [rows, k].

    Split a row into groups: its k largest lie in the k groups with the largest maxima. A maximum is
    far cheaper than a selection, so narrow the row down that way for as long as that is faster.
    """
    rows, length = magnitudes.shape
    members = next((size for size in (8, 4, 7, 6, 5, 3) if length % size == 0 and length >= 4 * size * k), 0)
    if not members:
        return _select(magnitudes, k)
    groups = length // members  # interleaved, so that the maximum runs down contiguous vectors
    best_groups = top_k(magnitudes.view(rows, members, groups).amax(1), k)
    offsets = torch.arange(0, length, groups, device=magnitudes.device)
    candidates = (best_groups[:, None, :] + offsets[:, None]).flatten(1)
    return candidates.gather(1, _select(magnitudes.gather(1, candidates), k))


def _select(magnitudes: Tensor, k: int) -> Tensor:
    # Non-negative floats are ordered as their bits are. With the position below those bits no two
    # keys are equal, and the earlier of a tie wins whatever the algorithm.
    length, bits = magnitudes.shape[1], magnitudes.view(torch.int32)
    if bits.device.type in WIDE_KEY_TYPES:
        return torch.add(torch.arange(0, -length, -1, device=bits.device), bits, alpha=length).topk(k).indices
    keys = np.arange(length) - (bits.cpu().numpy().astype(np.int64) << 32)
    keys.sort()  # vectorised, and so faster than torch's selection
    return torch.from_numpy(keys[:, :k] & (2**32 - 1)).to(bits.device)
