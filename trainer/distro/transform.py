"""The orthonormal DCT-II of every chunk of a strip, as two matrix products in true float32."""

import functools
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.distro.strips import scratch, upload

_precision_lock = threading.RLock()


def cosines(length: int) -> NDArray[np.float64]:
    """The basis, [frequency, position]."""
    frequency, position = np.ogrid[:length, :length]
    angle = np.pi * ((2 * position + 1) * frequency % (4 * length)) / (2 * length)
    return np.asarray(np.sqrt(np.where(frequency == 0, 1, 2) / length) * np.cos(angle))


@functools.cache
def basis(length: int, device: torch.device) -> Tensor:
    return upload(torch.from_numpy(cosines(length).astype(np.float32)), device)


def along_height(matrix: Tensor, strip: Tensor, out: Tensor) -> Tensor:
    """`matrix` times each chunk of a [bands, height, across, width] strip."""
    torch.bmm(matrix.expand(len(strip), -1, -1), strip.flatten(2), out=out.flatten(2))
    return out


def dct(strip: Tensor, *, inverse: bool = False) -> Tensor:
    """The transformed strip, in the scratch slot "second". The input may be in that slot too."""
    _, height, _, width = strip.shape
    rows, columns = basis(height, strip.device), basis(width, strip.device)
    half = scratch("first", strip.shape, strip.device)
    torch.mm(strip.flatten(0, 2), columns if inverse else columns.T, out=half.flatten(0, 2))
    return along_height(rows.T if inverse else rows, half, scratch("second", strip.shape, strip.device))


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
