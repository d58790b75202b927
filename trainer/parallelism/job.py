"""The planner's input."""

from dataclasses import dataclass, fields

from trainer.errors import TrainerError
from trainer.parallelism.layers import MAX_DIMENSION
from trainer.parallelism.shape import ModelShape


@dataclass(frozen=True)
class Job:
    """One client's work in one round."""

    model: ModelShape
    seq_len: int
    samples: int  # this client's share of the batch
    deadline: float | None = None  # seconds

    def __post_init__(self) -> None:
        for name, value in (("sequence length", self.seq_len), ("batch", self.samples)):
            if not 1 <= value <= MAX_DIMENSION:
                raise TrainerError(f"the {name} must be from 1 to {MAX_DIMENSION:,}, not {value}")
        if self.deadline is not None and not 0 < self.deadline < float("inf"):
            raise TrainerError(f"the deadline must be a positive number of seconds, not {self.deadline}")


@dataclass(frozen=True)
class Pins:
    """Choices that the user has made. The planner chooses whatever is None."""

    data_parallelism: int | None = None  # counts FSDP shards as well as replicas
    tensor_parallelism: int | None = None
    micro_batch: int | None = None
    shards: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None and not 1 <= value <= MAX_DIMENSION:
                name = field.name.replace("_", " ")
                raise TrainerError(f"{name} must be from 1 to {MAX_DIMENSION:,}, not {value}")
        if self.data_parallelism and self.shards and self.data_parallelism % self.shards:
            raise TrainerError(
                f"{self.shards} FSDP shards do not divide a data parallelism of {self.data_parallelism}: "
                "change one of them"
            )

    @property
    def least_workers(self) -> int:
        return (self.data_parallelism or self.shards or 1) * (self.tensor_parallelism or 1)
