"""The inputs of the memory and speed models: counted sizes, and a few measured constants."""

from dataclasses import dataclass
from functools import cached_property

from trainer.layout import Layout
from trainer.parallelism.machine import Device
from trainer.parallelism.shape import ModelShape


@dataclass(frozen=True)
class Constants:
    """Fitted to published runs by `benchmarks/planner_accuracy.py`, which prints these values."""

    # Memory
    allocator_slack: float = 0.0543  # reserved beyond what activations and logits need, as a fraction of them
    stale_logits: float = 0.307  # fraction of the previous micro-batch's logits that stays reserved
    usable_share: float = 0.876  # of free memory; the rest is CUDA's context, NCCL's buffers and fragments

    # Compute
    matmul_efficiency: float = 0.84  # fraction of the GPU's rated FLOPS
    attention_efficiency: float = 0.328  # likewise, up to Ada
    hopper_attention_efficiency: float = 0.174  # later tensor cores are faster than attention kernels can use
    activation_passes: float = 13.5  # bytes of memory traffic for each byte of activations
    launch_seconds: float = 0.00454  # for Python to queue one layer's kernels, forward and backward

    # Communication
    network_latency: float = 0.00205  # seconds that each further machine adds to a step
    network_gb_per_s: float = 12.5  # not fitted: a client's machines are assumed to have 100 Gb/s Ethernet


@dataclass(frozen=True)
class Workload:
    """What the engine stores in one step. The accuracy benchmark subclasses it for other programs."""

    model: ModelShape
    device: Device  # the `weakest` of the workers' devices
    layout: Layout
    seq_len: int
    samples: int  # over all data ranks
    constants: Constants = Constants()

    # Bytes for each parameter
    gradient_bytes = 4
    optimizer_bytes = 8  # the master weights and the momentum
    optimizer_traffic = 128  # moved to and from memory by the optimizer step

    norm_copy_bytes = 4  # a norm that is not fused also keeps its input in float32
    outer_split = 1  # tensor parallelism does not split embeddings, logits or the states between layers
    exposed_tensor_share = 1.0  # and its communication does not overlap with compute

    @cached_property
    def element_bytes(self) -> int:
        """The size of an activation, or of a weight in the copy of the model that computes."""
        return 2 if self.device.has_bfloat16 else 4

    @property
    def logit_bytes(self) -> int:
        """At the peak, with its gradient."""
        return 2 * self.element_bytes

    @property
    def has_fused_attention(self) -> bool:
        """Whether torch has a kernel, with a backward pass, that never stores all the attention scores."""
        attention = self.model.attention
        if attention.eager or self.device.kind == "mps":
            return False
        if self.device.kind == "cpu":
            return attention.key_size == attention.value_size
        return self.device.has_bfloat16 or attention.kv_heads == attention.heads

    @cached_property
    def rank_samples(self) -> int:
        """The samples of the busiest data rank."""
        return -(-self.samples // self.layout.data_ranks)

    @property
    def micro_batch(self) -> int:
        return min(self.layout.micro_batch, self.rank_samples)

    @cached_property
    def tensor_rank_parameters(self) -> float:
        """The parameters of one tensor-parallel rank, before FSDP shards them."""
        outer = self.model.outer_parameters
        return outer / self.outer_split + (self.model.parameters - outer) / self.layout.tensor

    @property
    def worker_parameters(self) -> float:
        return self.tensor_rank_parameters / self.layout.shards

    @property
    def optimizer_parameters(self) -> float:
        """The most that one worker holds optimizer state for. A tensor's state is never split."""
        return max(self.model.parameters / self.layout.workers, self.model.largest_tensor)
