"""The few numbers in the memory and speed models that come from measurement and not from counting."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    """Fitted to published runs by `benchmarks/planner_accuracy.py`, which prints these values."""

    # Memory
    allocator_slack: float = 0.0543  # reserved beyond what activations and logits need, as a share of them
    stale_logits: float = 0.307  # share of its logits' blocks that the micro batch before leaves reserved
    usable_share: float = 0.876  # of free memory; the rest is CUDA's context, NCCL's buffers and fragments

    # Computing
    matmul_efficiency: float = 0.84  # of the maker's figure
    attention_efficiency: float = 0.328  # likewise, up to Ada
    hopper_attention_efficiency: float = 0.174  # later tensor cores outran the attention kernels
    activation_passes: float = 13.5  # memory traffic for each byte of activations, at the maker's bandwidth
    launch_seconds: float = 0.00454  # for Python to queue one layer, forward and backward

    # Exchanging
    network_gb_per_s: float = 172  # of one machine in a cluster
    network_latency: float = 0.00205  # seconds that each further machine adds to a step
    exposed_tensor_share: float = 0.559  # of asynchronous tensor exchanges, the part not hidden by computing
    bucket_overlap: float = 0.335  # share of the last micro batch that hides a bucketed all-reduce
    bucket_congestion: float = 9.2  # how many times slower that all-reduce is on very many machines


FITTED = Constants()
