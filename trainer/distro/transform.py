"""The orthonormal DCT-II of every chunk of a strip, as two matrix products in true float32."""

import functools
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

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


def dct(strip: Tensor) -> Tensor:
    """From [bands, height, across, width] to a view as [bands, across, height, width].

    The result is in the scratch slot "second". The input may be in that slot too.
    """
    bands, height, across, width = strip.shape
    half = scratch("first", (bands, height, across * width), strip.device)
    torch.mm(strip.view(-1, width), basis(width, strip.device).T, out=half.view(-1, width))
    return times_each(basis(height, strip.device), half, "second").view(strip.shape).transpose(1, 2)


def times_each(matrix: Tensor, stack: Tensor, slot: str) -> Tensor:
    """A square matrix times each matrix of a stack, in a scratch slot that the stack is not in."""
    return torch.bmm(
        matrix.expand(stack.shape[0], -1, -1), stack, out=scratch(slot, stack.shape, stack.device)
    )


@contextmanager
def true_float32(tensors: Iterable[Tensor]) -> Iterator[None]:
    """No autograd, no autocast, and no TF32 or bfloat16 inside float32 products.

    Torch keeps the last setting for the whole process, so threads take turns.
    """
    with _precision_lock, torch.no_grad(), ExitStack() as stack:
        for device_type in {tensor.device.type for tensor in tensors}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        # Torch 2.9 added a switch for each back end, beside the overall one.
        backends = (torch.backends.cuda, torch.backends.mkldnn)
        switches = [getattr(backend, "matmul", None) for backend in backends]
        saved = [(switch, getattr(switch, "fp32_precision", None)) for switch in switches]
        try:
            overall = torch.get_float32_matmul_precision()
        except RuntimeError:  # it has no answer once the newer switches disagree with it
            overall = "highest"
        torch.set_float32_matmul_precision("highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(overall)
            for switch, precision in saved:
                if switch is not None and precision is not None:
                    switch.fp32_precision = precision
