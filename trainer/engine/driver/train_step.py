"""Having the workers turn a batch into a gradient, which stays with them."""

import asyncio
import math
import time
from dataclasses import dataclass, replace

from trainer.data import IGNORED, Batch
from trainer.engine.driver.crew import Crew
from trainer.engine.driver.microbatch import divide
from trainer.engine.errors import OutOfMemory
from trainer.engine.messages import Message
from trainer.layout import Layout


@dataclass(frozen=True)
class Gradient:
    loss: float
    norm: float
    pass_seconds: list[list[float]]  # for each worker
    started: float  # attempts that ran out of memory came before this

    @property
    def compute_seconds(self) -> float:
        return max(map(sum, self.pass_seconds))


async def gradient_of(crew: Crew, batch: Batch, lookahead_lr: float, stop: asyncio.Event) -> Gradient | None:
    """None if stopped. Makes the layout leaner until the batch fits."""
    while not stop.is_set():
        await crew.arrange()
        micro_batch = min(crew.layout.micro_batch, crew.share(len(batch)))
        try:
            return await _attempt(crew, batch, micro_batch, lookahead_lr, stop)
        except OutOfMemory:
            crew.rearrange(leaner(replace(crew.layout, micro_batch=micro_batch)))
    return None


async def _attempt(
    crew: Crew, batch: Batch, micro_batch: int, lookahead_lr: float, stop: asyncio.Event
) -> Gradient | None:
    started = time.perf_counter()
    shares = await asyncio.to_thread(divide, batch, crew.layout.data_ranks, micro_batch)
    predicted = max(1, int((batch.targets() != IGNORED).sum()))
    fields = {
        "passes": max(len(share.shapes) for share in shares),
        "weight": 1 / predicted,
        "lookahead_lr": lookahead_lr,
    }
    commands = [
        Message("gradient", fields | {"shapes": one.shapes}, [one.inputs, one.targets]) for one in shares
    ]
    replies = await crew.call_data_ranks(commands, stop)
    if replies is None:
        return None
    loss, squares = (sum(reply.fields[key] for reply in replies) for key in ("loss", "squares"))
    seconds = [reply.fields["seconds"] for reply in replies]
    return Gradient(loss / predicted, math.sqrt(squares), seconds, started)


def leaner(layout: Layout) -> Layout:
    """The next layout to try. Raises if there is none."""
    on_accelerator = layout.devices[0] != "cpu"
    if layout.micro_batch > 1:
        return replace(layout, micro_batch=layout.micro_batch // 2)
    if not layout.activation_checkpointing:
        return replace(layout, activation_checkpointing=True)
    if on_accelerator and not layout.host_state:
        return replace(layout, host_state=True)
    if on_accelerator and not layout.host_gradients:
        return replace(layout, host_gradients=True)
    offloading = " and with state and gradients in host memory" if on_accelerator else ""
    raise OutOfMemory(
        f"one sample runs out of memory, even with activation checkpointing{offloading}: "
        f"free some, or use {'more or larger devices' if on_accelerator else 'a larger machine'}"
    )
