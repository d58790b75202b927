"""From gradients to results. All of this is private to a client.

A momentum is contiguous float32 on any device. Nothing here waits for the device,
except `check_gradients` and `to_host`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.distro.chunking import Chunking
from trainer.distro.payload import TensorResult
from trainer.distro.settings import as_float32
from trainer.distro.tiles import Tile, as_bands, is_accelerator, iter_tiles, scratch, tile_size, upload
from trainer.distro.transform import basis, dct, times_each, true_float32
from trainer.errors import TrainerError

WIDE_KEY_TYPES = ("cuda",)  # whose topk compares all 64 bits: MPS narrows them to 32
_MAX_GRADIENT = 2.0**96  # leaves float32 room for the momentum's and the transform's sums


class Coefficients(NamedTuple):
    """The unquantised coefficients that `encode_all` chose, on the momentum's device."""

    indices: Tensor  # [chunks, kept] int64
    values: Tensor  # [chunks, kept] float32


def to_host(chosen: Mapping[str, Coefficients]) -> dict[str, TensorResult]:
    """In two copies, however many tensors there are."""
    parts = list(chosen.values())
    device, sizes = parts[0].indices.device, [part.indices.numel() for part in parts]
    indices = torch.cat([part.indices.flatten().to(device) for part in parts]).cpu().split_with_sizes(sizes)
    values = torch.cat([part.values.flatten().to(device) for part in parts]).cpu().split_with_sizes(sizes)
    return {
        name: TensorResult(where.numpy().reshape(part.indices.shape), what.numpy().reshape(part.values.shape))
        for name, part, where, what in zip(chosen, parts, indices, values, strict=True)
    }


def check_gradients(gradients: Mapping[str, Tensor], lr: float) -> None:
    """Raise if a gradient would corrupt the momentum, which could never recover from a NaN."""
    limit = _MAX_GRADIENT / max(as_float32(lr), 1.0)
    tensors = [gradient.detach() for gradient in gradients.values()]
    if not tensors:
        return
    if is_accelerator(tensors[0].device):
        peaks = torch._foreach_norm(tensors, torch.inf)
    else:  # where that norm is not vectorised
        peaks = tuple(torch.stack(tensor.aminmax()).abs().max() for tensor in tensors)
    on_host = torch.stack([peak.to(peaks[0].device) for peak in peaks]).tolist()
    for name, peak in zip(gradients, on_host, strict=True):
        if not peak <= limit:
            raise TrainerError(
                f"the gradient of {name} is not finite, or nearly so ({peak:.3g}): "
                "skip this batch, or lower the learning rate"
            )


def encode_all(
    momenta: Mapping[str, Tensor],
    gradients: Mapping[str, Tensor],
    chunkings: Mapping[str, Chunking],
    *,
    lr: float,
    decay: float,
    previous: Mapping[str, Coefficients],
) -> dict[str, Coefficients]:
    """Set each momentum to decay * (momentum - previous) + lr * gradient, and pick its largest coefficients.

    A gradient may have any float type, strides and device, and a missing one is zero. What is picked stays
    in the momentum until it comes back in `previous`, which has every tensor or none.
    """
    lr, decay = as_float32(lr), as_float32(decay, "decay")
    gradients = {
        name: gradient.detach().reshape(as_bands(momenta[name], chunkings[name]).shape)
        for name, gradient in gradients.items()
    }
    chosen: dict[str, list[Coefficients]] = {name: [] for name in momenta}
    with true_float32(momenta.values()):
        for tile in iter_tiles(momenta, chunkings, results=1):
            if previous:
                _subtract(tile, previous)
            torch._foreach_mul_(tile.views, decay)
            _accumulate(tile, gradients, lr)
            indices, values = _largest(dct(tile.joined()), tile.chunking.kept)
            counts = [piece.chunks.stop - piece.chunks.start for piece in tile.pieces]
            parts = map(Coefficients, indices.split_with_sizes(counts), values.split_with_sizes(counts))
            for piece, part in zip(tile.pieces, parts, strict=True):
                chosen[piece.name].append(part)
    return {name: _join(parts) for name, parts in chosen.items()}


def look_ahead(master: Tensor, momentum: Tensor, lr: float, out: Tensor) -> None:
    """Write master - lr * sign(momentum), an estimate of the update still in flight, rounded once.

    `out` may have any float type, strides and device, and may be `master` itself.
    """
    lr = as_float32(lr)
    step = max(1, tile_size(master.device) // max(1, master.shape[1:].numel()))
    with torch.no_grad():
        for start in range(0, len(master), step):
            rows = slice(start, start + step)
            signs = torch.sign(momentum[rows], out=scratch("first", master[rows].shape, master.device))
            out[rows].copy_(torch.add(master[rows], signs, alpha=-lr, out=signs))


def top_k(magnitudes: Tensor, k: int) -> Tensor:
    """Positions of the k largest in each row of non-negative float32: [rows, n] -> [rows, k].

    Split a row into groups: its k largest lie in the k groups with the largest maxima. A maximum is
    far cheaper than a selection, so narrow the row down that way for as long as that is faster.
    The result is exact, and ties are broken the same way on every device.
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


def _largest(coefficients: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    bands, across, height, width = coefficients.shape
    magnitudes = scratch("first", coefficients.shape, coefficients.device)
    torch.abs(coefficients, out=magnitudes)  # which also makes each chunk contiguous
    rows = magnitudes.view(bands * across, height * width)
    indices = top_k(rows, kept)
    if is_accelerator(rows.device):  # MPS has no `take`, which saves this copy on a CPU
        magnitudes.copy_(coefficients)
        return indices, rows.gather(1, indices)
    starts = torch.arange(0, magnitudes.numel(), height * width, device=indices.device)
    return indices, coefficients.take(indices + starts[:, None])


def _subtract(tile: Tile, previous: Mapping[str, Coefficients]) -> None:
    height, width, device = tile.chunking.height, tile.chunking.width, tile.device
    parts = [
        Coefficients(*(upload(part[chunks], device) for part in previous[name]))
        for name, _, chunks in tile.pieces
    ]
    indices, values = _join(parts)
    shape = (len(indices), height, width)
    if tile.chunking.kept > min(height, width):
        dense = scratch("first", (len(indices), height * width), device).zero_().scatter_(1, indices, values)
        half = torch.matmul(dense.view(shape), basis(width, device), out=scratch("second", shape, device))
        sent = times_each(basis(height, device).T, half, "first")
    else:  # with few coefficients, a sum of their outer products is cheaper than the inverse transform
        down = torch.embedding(basis(height, device), indices // width)  # [chunks, kept, height]
        along = torch.embedding(basis(width, device), indices % width).mul_(values[..., None])
        sent = torch.bmm(down.mT, along, out=scratch("first", shape, device))
    torch._foreach_sub_(tile.views, tile.split(sent))


def _accumulate(tile: Tile, gradients: Mapping[str, Tensor], lr: float) -> None:
    views, parts = [], []
    for (name, bands, _), view in zip(tile.pieces, tile.views, strict=True):
        if name in gradients:
            views.append(view)
            parts.append(gradients[name][bands].to(tile.device))
    if views:
        torch._foreach_add_(views, parts, alpha=lr)


def _join(parts: Sequence[Coefficients]) -> Coefficients:
    return parts[0] if len(parts) == 1 else Coefficients(*map(torch.cat, zip(*parts, strict=True)))
