"""What is read from logits. The work goes in strips, so they are never all in float32."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

_LOGITS_AT_ONCE = 1 << 23


def cross_entropy(logits: Tensor, targets: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    """The summed loss, and `weight` times its gradient."""
    flat = logits.flatten(0, 1)  # [tokens, vocabulary]
    slope, total = torch.empty_like(flat), torch.zeros((), device=flat.device)
    for strip in _strips(flat):
        exact = flat[strip].float().detach().requires_grad_()
        loss = nn.functional.cross_entropy(exact, targets.flatten()[strip], reduction="sum")
        slope[strip] = torch.autograd.grad(loss * weight, exact)[0]
        total += loss.detach()
    return total, slope.view_as(logits)


def log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    flat, wanted = logits.flatten(0, 1), targets.flatten()
    losses = [
        nn.functional.cross_entropy(flat[s].float(), wanted[s], reduction="none") for s in _strips(flat)
    ]
    return -torch.cat(losses).view_as(targets)


def _strips(flat: Tensor) -> Iterator[slice]:
    # Rounded up: glibc keeps freed blocks of under 32 MiB in its heap, where several strips would pile up.
    rows = _LOGITS_AT_ONCE // flat.shape[1] + 1
    return (slice(start, start + rows) for start in range(0, len(flat), rows))
