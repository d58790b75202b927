"""Cross-entropy in blocks of rows, so that the logits are never all in float32 at once."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

_LOGITS_AT_ONCE = 1 << 23


def cross_entropy(logits: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The summed loss, and `scale` times its gradient."""
    flat = logits.flatten(0, 1)  # [tokens, vocabulary]
    grad_logits, total = torch.empty_like(flat), torch.zeros((), device=flat.device)
    for rows in _row_blocks(flat):
        exact = flat[rows].float().detach().requires_grad_()
        loss = nn.functional.cross_entropy(exact, targets.flatten()[rows], reduction="sum")
        grad_logits[rows] = torch.autograd.grad(loss * scale, exact)[0]
        total += loss.detach()
    return total, grad_logits.view_as(logits)


def log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    flat, wanted = logits.flatten(0, 1), targets.flatten()
    losses = [
        nn.functional.cross_entropy(flat[s].float(), wanted[s], reduction="none") for s in _row_blocks(flat)
    ]
    return -torch.cat(losses).view_as(targets)


def _row_blocks(flat: Tensor) -> Iterator[slice]:
    # Rounded up: glibc keeps freed blocks of under 32 MiB in its heap, where several of ours would pile up.
    rows = _LOGITS_AT_ONCE // flat.shape[1] + 1
    return (slice(start, start + rows) for start in range(0, len(flat), rows))
