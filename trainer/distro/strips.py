"""Working through a tensor piece by piece: in the cache on a CPU, in large launches on an accelerator."""

import math
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trainer.distro.chunking import Chunking

CPU_STRIP = 2**19  # elements for each thread
ACCELERATOR_STRIP = 2**25

_buffers = threading.local()


def strip_size(device: torch.device) -> int:
    return CPU_STRIP * min(torch.get_num_threads(), 8) if device.type == "cpu" else ACCELERATOR_STRIP


def as_bands(tensor: Tensor, chunking: Chunking) -> Tensor:
    """A view as [bands, height, chunks across, width], where `[y, :, x]` is one chunk."""
    if not tensor.is_contiguous():
        raise ValueError("DisTrO works on contiguous tensors")
    across = 1 if len(chunking.shape) == 1 else tensor.shape[-1] // chunking.width
    return tensor.view(tensor.numel() // (chunking.size * across), chunking.height, across, chunking.width)


def strips(bands: Tensor, extra: int) -> Iterator[tuple[slice, slice]]:
    """Ranges of bands, each with its range of chunks. A chunk needs `extra` elements of working space."""
    count, height, across, width = bands.shape
    step = max(1, strip_size(bands.device) // (across * max(height * width, extra)))
    for start in range(0, count, step):
        yield slice(start, start + step), slice(start * across, (start + step) * across)


def scratch(slot: str, shape: Sequence[int], device: torch.device) -> Tensor:
    """Uninitialised float32, valid until this thread next asks for the same slot."""
    if device.type != "cpu":  # its allocator already reuses memory
        return torch.empty(shape, dtype=torch.float32, device=device)
    size = math.prod(shape)
    buffer: Tensor | None = getattr(_buffers, slot, None)
    if buffer is None or len(buffer) < size:
        with torch.inference_mode(False):  # or it could not be written outside that mode
            buffer = torch.empty(size, dtype=torch.float32, device=device)
        setattr(_buffers, slot, buffer)
    return buffer[:size].view(*shape)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a host tensor without waiting for the work that a GPU has queued."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
