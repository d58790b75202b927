"""The settings on which all peers of a run agree."""

import struct
from dataclasses import dataclass
from numbers import Integral, Real

from trainer.errors import TrainerError

MAX_CHUNK = 256  # beyond it the sums of the exact aggregation could pass 2**24
MAX_RESULTS = 1023  # in one step: the aggregation counts them in ten bits

_FLOAT32_MAX = (2 - 2**-23) * 2**127


@dataclass(frozen=True)
class DistroSettings:
    chunk: int = 64
    top_k: int = 8  # 0 counts as 1, and a chunk never sends more than it has
    one_bit: bool = True
    decay: float = 0.999
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.chunk, Integral) or self.chunk < 1:
            raise TrainerError(f"the DisTrO chunk is {self.chunk!r}: use a whole number, 1 to {MAX_CHUNK}")
        if self.chunk > MAX_CHUNK:
            raise TrainerError(
                f"a DisTrO chunk of {self.chunk} is too long to aggregate exactly: use {MAX_CHUNK} or less"
            )
        if not isinstance(self.top_k, Integral) or self.top_k < 0:
            raise TrainerError(f"the DisTrO top-k is {self.top_k!r}: use a positive whole number")
        if not isinstance(self.decay, Real) or not 0 <= self.decay <= 1:
            raise TrainerError(f"the DisTrO decay is {self.decay!r}: use a number from 0 to 1")
        as_float32(self.weight_decay, "weight decay")


def as_float32(rate: float, what: str = "learning rate") -> float:
    """The nearest float32, which hides last-bit differences between math libraries."""
    try:
        usable = not isinstance(rate, str) and 0 <= float(rate) <= _FLOAT32_MAX
    except (TypeError, ValueError, OverflowError):
        usable = False
    if not usable:
        raise TrainerError(f"the {what} is {rate!r}: use a finite number, 0 or more")
    # abs: -0.0 would give zero weights another sign than 0.0 does.
    return abs(float(struct.unpack("f", struct.pack("f", float(rate)))[0]))
