"""How long a step takes: arithmetic, memory traffic, Python's pace, and what crosses the links."""

from dataclasses import dataclass

from trainer.parallelism.constants import Constants
from trainer.parallelism.cost_profile import Spread, Workload
from trainer.parallelism.hardware import Hardware
from trainer.parallelism.memory import layer_activations

# Assumed, since the published runs do not tell them apart from the fitted constants.
LINK_EFFICIENCY = 0.75  # of NVLink's or PCIe's rate
PAGEABLE_COPY = 12e9  # bytes a second between a device and host memory that is not pinned

UNCONGESTED_MACHINES = 32  # beyond this, all-reduce in small buckets collapsed in every published run


@dataclass(frozen=True)
class Timing:
    """Seconds in one step."""

    compute: float  # forward and backward
    communication: float  # the part that computing does not hide
    update: float  # the optimizer, with its trips to host memory

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.update


def step_time(work: Workload, hardware: Hardware, constants: Constants) -> Timing:
    passes, rest = divmod(work.rank_samples, work.micro_batch)
    busy, waiting = _micro_batch(work, hardware, constants, work.micro_batch)
    rest_busy, rest_waiting = _micro_batch(work, hardware, constants, rest) if rest else (0, 0)
    return Timing(
        compute=passes * busy + rest_busy,
        communication=passes * waiting + rest_waiting + _exchange(work, hardware, constants, busy),
        update=_update(work, hardware),
    )


def _micro_batch(work: Workload, hardware: Hardware, constants: Constants, size: int) -> tuple[float, float]:
    """Seconds of computing, and seconds of waiting for other workers."""
    model, layout, recipe, tokens = work.model, work.layout, work.recipe, size * work.seq_len
    device = _arithmetic(work, hardware, constants, tokens) + _traffic(work, hardware, constants, tokens)
    launches = model.layers * constants.launch_seconds * (3 + layout.activation_checkpointing) / 3
    # Tensor ranks sum the hidden states twice in each layer and each pass, and a sum goes round twice.
    sums = 2 * model.layers * (2 + layout.activation_checkpointing)
    summed = 2 * sums * tokens * model.hidden_size * recipe.element * _foreign(layout.tensor)
    tensor = _transfer(summed, hardware, constants, network_rings=int(layout.tensor > len(layout.devices)))
    if recipe.sequence_parallel:
        tensor *= constants.exposed_tensor_share
    # Shards are gathered for both passes and reduced once, while other layers compute.
    moved = work.tensor_rank_parameters * (2 * recipe.element + recipe.gradients) * _foreign(layout.shards)
    leaves_machine = layout.shards * layout.tensor > len(layout.devices)
    shards = _transfer(moved, hardware, constants, layout.tensor if leaves_machine else 0)
    # Nothing computes while the embeddings and the first layer arrive.
    unhidden = shards * (model.outer_parameters + model.largest_layer) / model.parameters
    if layout.host_gradients:  # the device waits while each gradient is copied out and added to the sum
        unhidden += work.worker_parameters * (recipe.element + recipe.gradients) / _host_rate(hardware)
    compute = max(device, launches)
    return compute, max(max(compute, device + tensor) + unhidden, shards) - compute


def _arithmetic(work: Workload, hardware: Hardware, constants: Constants, tokens: int) -> float:
    model, layout, attention = work.model, work.layout, work.model.attention
    # Backward costs twice forward, and checkpointing repeats forward.
    passes = 3 + layout.activation_checkpointing
    active = sum(
        block.layers * (attention.parameters + block.active_parameters) for block in model.feed_forwards
    )
    products = 2 * (passes * active / layout.tensor + 3 * model.embedding / work.outer_split)
    # A token attends to half the sequence on average, and backward computes the scores again.
    width = attention.heads * (attention.key_size + attention.value_size) / layout.tensor
    scores = (passes + 0.5) * model.layers * width * work.seq_len
    hopper = hardware.capability >= (9, 0)
    attending = constants.hopper_attention_efficiency if hopper else constants.attention_efficiency
    return tokens * (products / constants.matmul_efficiency + scores / attending) / hardware.flops


def _traffic(work: Workload, hardware: Hardware, constants: Constants, tokens: int) -> float:
    model, recipe = work.model, work.recipe
    layers = sum(block.layers * layer_activations(work, block) for block in model.feed_forwards)
    layers *= (3 + work.layout.activation_checkpointing) / 3
    logits = model.vocab_size * recipe.logit / work.outer_split
    # Weights are read in both passes; a gradient is written, read, and added to the float32 sum.
    parameters = work.tensor_rank_parameters * 4 * recipe.element + work.worker_parameters * 8
    if work.layout.shards > 1:  # FSDP copies weights out of its buffers twice, and gradients into them once
        parameters += work.tensor_rank_parameters * (5 * recipe.element + 8)
    return (tokens * (layers + logits) * constants.activation_passes + parameters) / hardware.bandwidth


def _exchange(work: Workload, hardware: Hardware, constants: Constants, last_pass: float) -> float:
    """Once a step, float32 gradients go to whoever updates the weights, and new weights come back."""
    layout, recipe = work.layout, work.recipe
    if recipe.spread is Spread.BY_TENSOR:  # every tensor passes whole through every worker
        size, rings = work.model.parameters * (4.0 + recipe.element) * (layout.workers > 1), 1
    else:
        each = 8 + (recipe.element if recipe.spread is Spread.EVENLY else 0)
        size, rings = work.worker_parameters * each * _foreign(layout.replicas), layout.tensor
    seconds = _transfer(size, hardware, constants, rings if layout.machines > 1 else 0)
    if recipe.spread is Spread.WITH_WEIGHTS:  # in many small buckets, which start during the last backward
        seconds *= constants.bucket_congestion if layout.machines > UNCONGESTED_MACHINES else 1
        seconds = max(0, seconds - constants.bucket_overlap * last_pass)
    return seconds + (layout.machines - 1) * constants.network_latency


def _update(work: Workload, hardware: Hardware) -> float:
    seconds = work.recipe.update_traffic / hardware.bandwidth
    if work.layout.host_state:  # all of the state goes to the device and back, and the host reads it once
        seconds += (3 * work.recipe.optimizer + work.recipe.element) / _host_rate(hardware)
    seconds *= work.optimizer_parameters
    if work.layout.host_gradients:
        # Each worker's sum goes up to be collected, and each owner's gradients to be encoded. In between,
        # owners take turns to bring theirs down, since the next tensor's sum waits for every worker.
        moved = work.worker_parameters + work.model.parameters + work.optimizer_parameters
        seconds += moved * work.recipe.gradients / _host_rate(hardware)
    return seconds


def _host_rate(hardware: Hardware) -> float:
    return min(hardware.host_link * LINK_EFFICIENCY, PAGEABLE_COPY)


def _transfer(size: float, hardware: Hardware, constants: Constants, network_rings: int = 0) -> float:
    """Seconds for each worker to pass on `size` bytes, in rings of which some share the machine's network."""
    network = size * network_rings / (constants.network_gb_per_s * 1e9)
    return max(size / (hardware.peer_link * LINK_EFFICIENCY), network)


def _foreign(ranks: int) -> float:
    """The share of a collective's data that other ranks hold."""
    return (ranks - 1) / ranks
