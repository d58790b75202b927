"""What to give up when a batch runs out of memory, the cheapest first."""

from dataclasses import replace

from trainer.engine.errors import OutOfMemory
from trainer.layout import Layout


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
