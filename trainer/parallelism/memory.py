"""A worker's peak memory, by counting tensors."""

from dataclasses import dataclass

from trainer.parallelism.constants import Constants
from trainer.parallelism.cost_profile import Spread, Workload
from trainer.parallelism.shape import FeedForward


@dataclass(frozen=True)
class Memory:
    """Bytes on the fullest worker's device."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    logits: int
    workspace: int  # gathered shards, tensors in transit, and what the allocator holds in reserve

    @property
    def total(self) -> int:
        state = self.weights + self.gradients + self.optimizer
        return state + self.activations + self.logits + self.workspace


def peak_memory(work: Workload, constants: Constants) -> Memory:
    recipe, tokens = work.recipe, work.micro_batch * work.seq_len
    activations = tokens * _kept_activations(work)
    logits = tokens * work.model.vocab_size * recipe.logit / work.outer_split
    workspace = constants.allocator_slack * (activations + logits) + _backward_workspace(work)
    if work.rank_samples > work.micro_batch:
        workspace += constants.stale_logits * logits
    # The update comes when the activations are gone, so it needs only what they leave short.
    workspace = max(workspace, _update_workspace(work) - activations - logits)
    return Memory(
        weights=round(work.worker_parameters * recipe.weights),
        gradients=0 if work.layout.host_gradients else round(work.worker_parameters * recipe.gradients),
        optimizer=0 if work.layout.host_state else round(work.optimizer_parameters * recipe.optimizer),
        activations=round(activations),
        logits=round(logits),
        workspace=round(workspace) + recipe.fixed_workspace,
    )


def layer_activations(work: Workload, block: FeedForward) -> float:
    """Bytes that one layer keeps of each token for the backward pass."""
    model, recipe, attention = work.model, work.recipe, work.model.attention
    norm = recipe.element + (0 if recipe.fused_norms else 4)
    between = model.norms * model.hidden_size * norm / work.outer_split
    # Attention and the MLP each read a whole hidden state, and each expert has its own in, out and weighted.
    whole = (2 + 3 * block.routes) * model.hidden_size * recipe.element
    # Queries and outputs, keys and values.
    inner = (attention.heads + attention.kv_heads) * (attention.key_size + attention.value_size)
    inner += block.width * model.mlp_states
    split = inner * recipe.element + attention.normalised * norm + _scores(work)
    return between + whole + split / work.layout.tensor


def _kept_activations(work: Workload) -> float:
    model = work.model
    layers = [(block.layers, layer_activations(work, block)) for block in model.feed_forwards]
    if work.layout.activation_checkpointing:  # each layer's input, and the one layer being computed again
        inputs = model.layers * model.hidden_size * work.recipe.element / work.outer_split
        return inputs + max(size for _, size in layers)
    return sum(count * size for count, size in layers)


def _scores(work: Workload) -> int:
    """Bytes of attention weights for each token: the float32 softmax, and its bfloat16 copy if any."""
    if work.recipe.fused_attention:
        return 0
    return work.model.attention.heads * work.seq_len * (6 if work.recipe.element == 2 else 4)


def _backward_workspace(work: Workload) -> float:
    model, layout, element = work.model, work.layout, work.recipe.element
    scores = 2 * work.micro_batch * work.seq_len * _scores(work) / layout.tensor  # and their gradients
    if layout.shards > 1:
        outer, layer = model.outer_parameters / work.outer_split, model.largest_layer / layout.tensor
        # The embeddings stay gathered, with their gradients. Beside them are two layers, the gradient of one
        # and the float32 buffer that reduces it, or at the end the embeddings' own buffer.
        return scores + 2 * element * outer + max((3 * element + 4) * layer, 4 * outer)
    if work.recipe.spread is Spread.BY_TENSOR:  # a tensor's gradient, until it joins the float32 sum
        return scores + element * model.largest_tensor
    return scores


def _update_workspace(work: Workload) -> float:
    """An owner works on whole float32 tensors. It holds two where a gradient is gathered or fetched."""
    if work.recipe.spread is not Spread.BY_TENSOR:
        return 0
    layout = work.layout
    return (
        4
        * work.model.largest_tensor
        * (2 if layout.host_gradients or layout.shards * layout.tensor > 1 else 1)
    )
