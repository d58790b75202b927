"""The orthonormal DCT-II of every chunk of a tile, as two matrix products in true float32."""

import functools
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.distro.tiles import scratch, upload

_precision_lock = threading.RLock()


def cosines(length: int) -> NDArray[np.float64]:
    """The basis, [frequency, position]."""
    frequency, position = np.ogrid[:length, :length]
    angle = np.pi * ((2 * position + 1) * frequency % (4 * length)) / (2 * length)
    return np.asarray(np.sqrt(np.where(frequency == 0, 1, 2) / length) * np.cos(angle))


@functools.cache
def basis(length: int, device: torch.device) -> Tensor:
    return upload(torch.from_numpy(cosines(length).astype(np.float32)), device)


def dct(tile: Tensor) -> Tensor:
    """From [bands, height, across, width] to a view as [bands, across, height, width].

    The result is in the scratch slot "second". The input may be in that slot too.
    """
    bands, height, across, width = tile.shape
    half = scratch("first", (bands, height, across * width), tile.device)
    torch.mm(tile.view(-1, width), basis(width, tile.device).T, out=half.view(-1, width))
    return times_each(basis(height, tile.device), half, "second").view(tile.shape).transpose(1, 2)


def times_each(matrix: Tensor, stack: Tensor, slot: str) -> Tensor:
    """A square matrix times each matrix of a stack, in a scratch slot that the stack is not in."""
    return torch.bmm(
        matrix.expand(stack.shape[0], -1, -1), stack, out=scratch(slot, stack.shape, stack.device)
    )


@contextmanager
def true_float32(tensors: Iterable[Tensor]) -> Iterator[None]:
    """No autograd, no autocast, and no TF32 or bfloat16 inside float32 products.

    Torch keeps the last setting for the whole process, so a lock keeps other threads out.
    """
    with _precision_lock, torch.no_grad(), ExitStack() as stack:
        for device_type in {tensor.device.type for tensor in tensors}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        # Each back end has a switch of its own, beside the overall one.
        switches: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
        saved = [(switch, switch.fp32_precision) for switch in switches]
        try:
            overall = torch.get_float32_matmul_precision()
        except RuntimeError:  # raised once the back ends' switches disagree with it
            overall = "highest"
        torch.set_float32_matmul_precision("highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(overall)
            for switch, precision in saved:
                switch.fp32_precision = precision
