"""From everyone's results to a step on the weights, with the same bits on every machine.

The step is the sign of an inverse DCT, so near zero a last-bit difference would move a weight the other
way. Here every operand of a sum is an integer and every partial sum is below 2**24. Float32 holds those
exactly, so the order of summation, fused multiply-adds and the library cannot change anything.

1. The basis is B = round(2**11 * C).
2. Values become integers of at most `value_bits` bits, scaled by one power of two for each chunk.
3. A coefficient of Q is the rounded mean of the values sent for it.
4. Q @ B is scaled and rounded as in 2, and B.T times that gives the signs.

A change to any of this is a change of the swarm protocol.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.distro.chunking import Chunking
from trainer.distro.means import means_times_basis
from trainer.distro.payload import Result
from trainer.distro.settings import MAX_RESULTS, DistroSettings, as_float32
from trainer.distro.strips import as_bands, scratch, strips, upload
from trainer.distro.transform import along_height, cosines, true_float32
from trainer.errors import TrainerError

BASIS_BITS = 11
_SMALLEST_PEAK = 2.0**-100  # keeps scales finite, and rounds subnormals to zero, flushed or not


def value_bits(chunking: Chunking) -> int:
    """A column of B has an absolute sum below 2**14 up to length 64, and below 2**15 up to 256."""
    return 10 if max(chunking.height, chunking.width) <= 64 else 9


@functools.cache
def integer_basis(length: int, device: torch.device) -> Tensor:
    return upload(torch.from_numpy(np.rint(2**BASIS_BITS * cosines(length)).astype(np.float32)), device)


def apply_results(
    weights: Tensor, results: Sequence[Result], chunking: Chunking, settings: DistroSettings, lr: float
) -> None:
    """Decay the weights, then move each by `lr` against the sign of the results' mean.

    `weights` is contiguous float32 on any device: the whole tensor or a piece made of whole chunks, with
    `results`, from checked payloads, cut to match. With no results there is no step, and no decay.
    """
    lr = as_float32(lr)
    shrink = _shrink_factor(lr, settings.weight_decay)
    if len(results) > MAX_RESULTS:
        raise TrainerError(f"{len(results)} results in one step are too many: apply at most {MAX_RESULTS}")
    if weights.dtype != torch.float32:
        raise ValueError(f"DisTrO's weights are float32, not {weights.dtype}")
    if any(len(result.indices) * chunking.size != weights.numel() for result in results):
        raise ValueError("the results do not cover the same chunks as the weights")
    if not results:
        return
    bits = value_bits(chunking)
    with true_float32(weights.device):
        bands = as_bands(weights, chunking)
        for rows, chunks in strips(bands, extra=2 * len(results) * chunking.kept):
            strip = bands[rows]
            indices, values = _entries(results, chunks, settings.one_bit, bits, strip.device)
            signs = _inverse(indices, values, strip.shape, bits).sign_()
            if shrink != 1:
                strip.mul_(shrink)
            strip.add_(signs, alpha=-lr)  # lr * sign is exact, so fused or not there is one rounding


def _shrink_factor(lr: float, weight_decay: float) -> float:
    loss = lr * as_float32(weight_decay, "weight decay")  # exact in float64
    if loss > 1:
        raise TrainerError(
            f"a weight decay of {weight_decay:g} at learning rate {lr:g} would flip the weights' signs: "
            "lower one of them"
        )
    return as_float32(1 - loss)


def _entries(
    results: Sequence[Result], chunks: slice, one_bit: bool, bits: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Everyone's indices and integer values side by side: [chunks, results * kept]."""
    indices = np.concatenate([result.indices[chunks] for result in results], axis=1).astype(np.int32)
    values = np.concatenate([result.values[chunks] for result in results], axis=1)
    if one_bit:
        signs = upload(torch.from_numpy(1 - 2 * np.signbit(values).view(np.int8)), device)
        integers = signs.int() << bits
    else:
        floats = upload(torch.from_numpy(values), device)
        integers = floats.mul_(_scale(floats.abs().amax(1, keepdim=True), bits)).round_().int()
    return upload(torch.from_numpy(indices), device), integers


def _scale(peak: Tensor, bits: int) -> Tensor:
    """The power of two that brings `peak` into [2**(bits - 1), 2**bits), built from its exponent field."""
    exponent = (peak.clamp_min(_SMALLEST_PEAK).view(torch.int32) >> 23) - 127
    return ((bits - 1 - exponent + 127) << 23).view(torch.float32)


def _inverse(indices: Tensor, values: Tensor, shape: torch.Size, bits: int) -> Tensor:
    """B.T @ Q @ B as a strip of this shape, up to a positive factor for each chunk."""
    bands, height, across, width = shape
    half = means_times_basis(indices, values, height, integer_basis(width, values.device))
    if height == 1:
        return half.view(shape)
    chunks = half.view(bands * across, height * width)
    scale = _scale(torch.maximum(chunks.amax(1), -chunks.amin(1)), bits).view(bands, 1, across, 1)
    strip = scratch("first", shape, half.device)
    torch.mul(half.view(bands, across, height, width).transpose(1, 2), scale, out=strip).round_()
    return along_height(integer_basis(height, half.device).T, strip, out=half.view(shape))
