"""Q @ B, where Q holds the rounded mean of the integers sent for each coefficient.

There are two ways, and as both are exact they give the same bits. Each takes everyone's indices and
values side by side, as int32 of [chunks, entries], and returns float32 of [chunks * height, width].
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from trainer.distro.settings import MAX_RESULTS
from trainer.distro.tiles import is_accelerator, scratch

_SPARSE_SHARE = 16  # the sparse product is faster with up to one entry for this many coefficients
_COUNT_BITS = MAX_RESULTS.bit_length()
_VALUE_BITS = 12  # in a sort key, below the 16 of the index


def means_times_basis(indices: Tensor, values: Tensor, height: int, basis: Tensor) -> Tensor:
    # An accelerator does the full product in less time than the sparse one takes to launch.
    sparse = not is_accelerator(basis.device) and _SPARSE_SHARE * indices.shape[1] <= height * len(basis)
    return (_sparse if sparse else _dense)(indices, values, height, basis)


def _dense(indices: Tensor, values: Tensor, height: int, basis: Tensor) -> Tensor:
    chunks, width, indices = len(indices), len(basis), indices.long()
    means = scratch("first", (chunks, height * width), basis.device).zero_()
    # Adding these up sums the values in the high bits, and counts them in the low ones.
    packed = values.mul(2**_COUNT_BITS).add_(1)
    packed = means.view(torch.int32).scatter_add_(1, indices, packed).gather(1, indices)
    means.scatter_(1, indices, _mean(packed >> _COUNT_BITS, packed & (2**_COUNT_BITS - 1)))
    return torch.mm(
        means.view(-1, width), basis, out=scratch("second", (chunks * height, width), basis.device)
    )


def _sparse(indices: Tensor, values: Tensor, height: int, basis: Tensor) -> Tensor:
    """A row of the product is a weighted sum of a few rows of B, which is what an embedding bag computes."""
    bias, width = 2 ** (_VALUE_BITS - 1), len(basis)
    keys = indices.numpy() << _VALUE_BITS | values.numpy() + bias
    keys.sort()  # vectorised, unlike torch's
    chunk_starts = np.arange(len(keys), dtype=np.int32) * (height * width)
    positions = ((keys >> _VALUE_BITS) + chunk_starts[:, None]).ravel()

    # Entries for one coefficient are now adjacent, so their sum is a difference of running totals.
    ends = np.flatnonzero(np.append(positions[1:] != positions[:-1], True))
    totals = np.cumsum((keys & (2**_VALUE_BITS - 1)) - bias).take(ends)
    means = _mean(torch.from_numpy(np.diff(totals, prepend=0)), torch.from_numpy(np.diff(ends, prepend=-1)))

    positions = positions.take(ends)
    rows = positions // width
    sizes = np.bincount(rows, minlength=len(keys) * height)
    columns, starts = positions - rows * width, (sizes.cumsum() - sizes).astype(np.int32)
    return embedding_bag(
        torch.from_numpy(columns), basis, torch.from_numpy(starts), mode="sum", per_sample_weights=means
    )


def _mean(sums: Tensor, counts: Tensor) -> Tensor:
    # IEEE division errs by under 2**-14 here, and a mean that is no tie is over 2**-11 from one.
    return sums.float().div_(counts.float()).round_()
