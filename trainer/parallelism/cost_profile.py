"""What a training program keeps and moves: this project's engine, or the one behind a published run."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from trainer.layout import Layout
from trainer.parallelism.hardware import Hardware
from trainer.parallelism.machine import MIB
from trainer.parallelism.shape import ModelShape


class Spread(Enum):
    """Who keeps the optimizer's state for a parameter."""

    WITH_WEIGHTS = auto()  # every worker that holds the weight; replicas all-reduce their gradients
    EVENLY = auto()  # one replica, as in ZeRO's first stage
    BY_TENSOR = auto()  # the one worker that owns the whole tensor


@dataclass(frozen=True)
class Recipe:
    # Bytes for each parameter. Weights and gradients are divided among shards and tensor ranks.
    weights: int
    gradients: int
    optimizer: int
    spread: Spread

    element: int  # bytes of an activation
    logit: int  # bytes for each logit at the peak, counting its copies and its gradient
    fused_norms: bool = True  # otherwise a norm also keeps its input in float32
    fused_attention: bool = True  # otherwise attention keeps every score
    # Megatron's way: tensor ranks also split norms, embeddings and logits, and exchange while they compute.
    sequence_parallel: bool = False
    fixed_workspace: int = 0  # bytes
    update_traffic: int = 32  # bytes that updating a parameter moves to and from memory


@dataclass(frozen=True)
class Workload:
    """One step of one program on one layout."""

    model: ModelShape
    recipe: Recipe
    layout: Layout
    seq_len: int
    samples: int  # over all data ranks

    @cached_property
    def rank_samples(self) -> int:
        """The busiest data rank's."""
        return -(-self.samples // self.layout.data_ranks)

    @property
    def micro_batch(self) -> int:
        return min(self.layout.micro_batch, self.rank_samples)

    @property
    def outer_split(self) -> int:
        """Into how many parts tensor parallelism cuts embeddings, logits and the states between layers."""
        return self.layout.tensor if self.recipe.sequence_parallel else 1

    @cached_property
    def tensor_rank_parameters(self) -> float:
        """Before sharding."""
        outer = self.model.outer_parameters
        return outer / self.outer_split + (self.model.parameters - outer) / self.layout.tensor

    @property
    def worker_parameters(self) -> float:
        return self.tensor_rank_parameters / self.layout.shards

    @property
    def optimizer_parameters(self) -> float:
        """On the worker that has most."""
        even = self.model.parameters / self.layout.workers
        match self.recipe.spread:
            case Spread.WITH_WEIGHTS:
                return self.worker_parameters
            case Spread.EVENLY:
                return even
            case Spread.BY_TENSOR:
                return max(even, self.model.largest_tensor)


def engine_recipe(model: ModelShape, hardware: Hardware) -> Recipe:
    """DisTrO as `trainer.engine` runs it. The optimizer's state is the master weights and the momentum."""
    element = 2 if hardware.has_bfloat16 else 4
    return Recipe(
        weights=element,
        gradients=4,
        optimizer=8,
        spread=Spread.BY_TENSOR,
        element=element,
        logit=2 * element,
        fused_norms=False,
        fused_attention=_has_fused_attention(model, hardware),
        # The strips of the loss and of DisTrO. On the CPU, torch and transformers themselves count too.
        fixed_workspace=(450 if hardware.kind == "cpu" else 640) * MIB,
        update_traffic=128,
    )


def _has_fused_attention(model: ModelShape, hardware: Hardware) -> bool:
    """Whether torch has a kernel, with a backward pass, that never holds all the scores."""
    attention = model.attention
    if attention.eager or hardware.kind == "mps":
        return False
    if hardware.kind == "cpu":
        return attention.key_size == attention.value_size
    return hardware.has_bfloat16 or attention.kv_heads == attention.heads
