"""Using a checkpoint in this process, on the CPU in float32."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from trainer.data import IGNORED, Batch
from trainer.errors import TrainerError
from trainer.models.build import allocate, outline, skeleton
from trainer.models.folder import read_config
from trainer.models.weights import find_weights

_TOKENS_AT_ONCE = 2048


@torch.no_grad()
def sample_tokens(
    folder: Path, prompt: Sequence[int], count: int, *, temperature: float = 1.0, seed: int = 0
) -> list[int]:
    """`count` tokens that follow the prompt. A temperature of 0 takes the likeliest each time."""
    if not prompt:
        raise TrainerError("the prompt is empty: give at least one token")
    model, random = _load(folder), torch.Generator().manual_seed(seed)
    tokens = list(prompt)
    context = getattr(model.config, "max_position_embeddings", len(tokens) + count)
    for _ in range(count):
        logits = model(input_ids=torch.tensor([tokens[-context:]]), use_cache=False).logits[0, -1]
        if temperature == 0:
            tokens.append(int(logits.argmax()))
        else:
            tokens.append(int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=random)))
    return tokens[len(prompt) :]


@torch.no_grad()
def mean_loss(folder: Path, batch: Batch) -> float:
    """Cross-entropy in nats for each predicted token."""
    model = _load(folder)
    inputs, targets = torch.tensor(batch.input_ids).long(), torch.tensor(batch.targets()).long()
    rows = max(1, _TOKENS_AT_ONCE // inputs.shape[1])
    total = torch.zeros((), dtype=torch.float64)
    for part, wanted in zip(torch.split(inputs, rows), torch.split(targets, rows), strict=True):
        logits = model(input_ids=part, use_cache=False).logits
        total += nn.functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="sum")
    return float(total / (targets != IGNORED).sum())


def _load(folder: Path) -> nn.Module:
    config = read_config(folder)
    weights = find_weights(folder, outline(config))
    model = skeleton(config, torch.float32)
    allocate(model, torch.device("cpu"))
    tensors = model.state_dict()
    for name, source in (weights.parameters | weights.buffers).items():
        tensors[name].copy_(source.read())
    return model
