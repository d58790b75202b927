"""Q @ B, where Q holds the rounded mean of the integers sent for each coefficient.

There are two ways, and as both are exact they give the same bits. Each takes everyone's indices and
values side by side, as int32 of [chunks, entries], and returns float32 of [chunks * height, width].
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from trainer.distro.settings import MAX_RESULTS
from trainer.distro.strips import is_accelerator, scratch

_COUNT_BITS = MAX_RESULTS.bit_length()
_VALUE_BITS = 12  # in a sort key, below the 16 of the index


def means_times_basis(indices: Tensor, values: Tensor, height: int, basis: Tensor) -> Tensor:
    # An accelerator does the full product in less time than the sparse one takes to launch.
    sparse = not is_accelerator(basis.device) and 32 * indices.shape[1] <= height * len(basis)
    return (_sparse if sparse else _dense)(indices, values, height, basis)


def _dense(indices: Tensor, values: Tensor, height: int, basis: Tensor) -> Tensor:
    chunks, width, indices = len(indices), len(basis), indices.long()
    means = scratch("first", (chunks, height * width), basis.device).zero_()
    tallies = means.view(torch.int32).scatter_add_(1, indices, _tally(values)).gather(1, indices)
    means.scatter_(1, indices, _mean(tallies))
    return torch.mm(
        means.view(-1, width), basis, out=scratch("second", (chunks * height, width), basis.device)
    )


def _sparse(indices: Tensor, values: Tensor, height: int, basis: Tensor) -> Tensor:
    """A row of the product is a weighted sum of a few rows of B, which is what an embedding bag computes."""
    bias = 2 ** (_VALUE_BITS - 1)
    keys = (indices << _VALUE_BITS) + (values + bias)
    keys.numpy().sort()  # vectorised, unlike torch's
    indices, values = keys >> _VALUE_BITS, (keys & (2**_VALUE_BITS - 1)) - bias

    # Equal indices are now adjacent. The first of each run gets the mean, and the others zero.
    first = torch.ones_like(indices, dtype=torch.bool)
    torch.ne(indices[:, 1:], indices[:, :-1], out=first[:, 1:])
    runs = first.view(-1).cumsum(0).sub_(1)
    tallies = keys.new_zeros(len(runs)).scatter_add_(0, runs, _tally(values).view(-1)).index_select(0, runs)
    means = _mean(tallies).mul_(first.view(-1))

    rows = indices // len(basis)
    columns = torch.sub(indices, rows, alpha=len(basis)).view(-1)
    sizes = rows.new_zeros(len(rows), height).scatter_add_(1, rows.long(), torch.ones_like(rows)).view(-1)
    starts = sizes.cumsum(0, dtype=torch.int32).sub_(sizes)
    return embedding_bag(columns, basis, starts, mode="sum", per_sample_weights=means)


def _tally(values: Tensor) -> Tensor:
    """Adding these up sums the values in the high bits, and counts them in the low ones."""
    return (values << _COUNT_BITS).add_(1)


def _mean(tallies: Tensor) -> Tensor:
    # IEEE division errs by under 2**-14 here, and a mean that is no tie is over 2**-11 from one.
    return (tallies >> _COUNT_BITS).float().div_((tallies & (2**_COUNT_BITS - 1)).float()).round_()
