"""From a gradient to a result, one tensor at a time. All of this is private to a client.

`momentum` is contiguous float32 on any device: the whole tensor that `chunking` describes, or a piece
of it made of whole chunks. Nothing here waits for the device, except `check_gradients` and `to_host`.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.distro.chunking import Chunking
from trainer.distro.payload import Result
from trainer.distro.settings import as_float32
from trainer.distro.strips import as_bands, scratch, strip_size, strips, upload
from trainer.distro.topk import top_k
from trainer.distro.transform import basis, dct, true_float32
from trainer.errors import TrainerError

_MAX_GRADIENT = 2.0**96  # leaves float32 room for the momentum's and the transform's sums


class Coefficients(NamedTuple):
    """The unquantised coefficients that `encode` chose, on the momentum's device."""

    indices: Tensor  # [chunks, kept] int64
    values: Tensor  # [chunks, kept] float32

    def to_host(self) -> Result:
        return Result(self.indices.cpu().numpy(), self.values.cpu().numpy())


def check_gradients(gradients: Mapping[str, Tensor], lr: float) -> None:
    """Raise if a gradient would ruin the momentum, which could never recover from a NaN."""
    limit = _MAX_GRADIENT / max(as_float32(lr), 1.0)
    peaks = [torch.stack(gradient.detach().aminmax()).abs().max().float() for gradient in gradients.values()]
    if not peaks:
        return
    on_host = torch.stack([peak.to(peaks[0].device) for peak in peaks]).tolist()
    for name, peak in zip(gradients, on_host, strict=True):
        if not peak <= limit:
            raise TrainerError(
                f"the gradient of {name} is not finite, or nearly so ({peak:.3g}): "
                "skip this batch, or lower the learning rate"
            )


def encode(
    momentum: Tensor,
    gradient: Tensor | None,
    chunking: Chunking,
    *,
    lr: float,
    decay: float,
    previous: Coefficients | None = None,
) -> Coefficients:
    """Set momentum to decay * (momentum - previous) + lr * gradient, and pick its largest coefficients.

    The gradient may have any float type, strides and device. What is picked stays in the momentum until
    it comes back as `previous`.
    """
    lr, decay = as_float32(lr), as_float32(decay, "decay")
    device = momentum.device
    bands = as_bands(momentum, chunking)
    shape = (momentum.numel() // chunking.size, chunking.kept)
    indices = torch.empty(shape, dtype=torch.int64, device=device)
    values = torch.empty(shape, dtype=torch.float32, device=device)
    with true_float32(device):
        gradient = None if gradient is None else gradient.reshape(bands.shape)
        for rows, chunks in strips(bands, extra=2 * chunking.kept):
            strip = bands[rows]
            if previous is not None:
                _subtract(strip, previous.indices[chunks], previous.values[chunks])
            strip.mul_(decay)
            if gradient is not None:
                strip.add_(gradient[rows].to(device), alpha=lr)
            indices[chunks], values[chunks] = _largest(dct(strip), chunking.kept)
    return Coefficients(indices, values)


def subtract(momentum: Tensor, sent: Coefficients, chunking: Chunking) -> None:
    """Error feedback alone. Passing `previous` to `encode` does the same in one pass less."""
    bands = as_bands(momentum, chunking)
    with true_float32(momentum.device):
        for rows, chunks in strips(bands, extra=2 * chunking.kept):
            _subtract(bands[rows], sent.indices[chunks], sent.values[chunks])


def look_ahead(master: Tensor, momentum: Tensor, lr: float, out: Tensor) -> None:
    """Write master - lr * sign(momentum), a guess at the update still in flight, rounded once.

    `out` may have any float type, strides and device, and may be `master` itself.
    """
    lr = as_float32(lr)
    step = max(1, strip_size(master.device) // max(1, master.shape[1:].numel()))
    with torch.no_grad():
        for start in range(0, len(master), step):
            rows = slice(start, start + step)
            signs = torch.sign(momentum[rows], out=scratch("first", master[rows].shape, master.device))
            out[rows].copy_(torch.add(master[rows], signs, alpha=-lr, out=signs))


def _largest(coefficients: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    bands, height, across, width = coefficients.shape
    magnitudes = scratch("first", (bands, across, height, width), coefficients.device)
    torch.abs(coefficients.transpose(1, 2), out=magnitudes)  # which also makes each chunk contiguous
    indices = top_k(magnitudes.view(bands * across, height * width), kept)
    return indices, coefficients.take(_positions(indices, coefficients.shape))


def _subtract(strip: Tensor, indices: Tensor, values: Tensor) -> None:
    bands, height, across, width = strip.shape
    device = strip.device
    indices, values = upload(indices, device), upload(values, device)
    if indices.shape[1] > min(height, width):
        dense = scratch("second", strip.shape, device).zero_()
        dense.view(-1).scatter_(0, _positions(indices, strip.shape).view(-1), values.reshape(-1))
        strip.sub_(dct(dense, inverse=True))
        return
    # With few coefficients, a sum of their outer products is cheaper than the inverse transform.
    down = torch.embedding(basis(height, device), indices // width)  # [chunks, kept, height]
    along = torch.embedding(basis(width, device), indices % width).mul_(values[..., None])
    sent = torch.bmm(down.mT, along, out=scratch("first", (bands * across, height, width), device))
    strip.sub_(sent.view(bands, across, height, width).transpose(1, 2))


def _positions(indices: Tensor, shape: torch.Size) -> Tensor:
    """Where each chunk's indices, [chunks, n], lie in a flattened strip of this shape."""
    bands, height, across, width = shape
    tops = torch.arange(bands, device=indices.device) * (height * across * width)
    corners = tops[:, None] + torch.arange(across, device=indices.device) * width
    return torch.add(indices, indices // width, alpha=(across - 1) * width).add_(corners.view(-1, 1))
