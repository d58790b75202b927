"""How an engine call can fail."""

from trainer.errors import TrainerError


class EngineCrashed(TrainerError):
    """A worker died or failed. All workers are stopped, and the weights and momentum are gone."""


class NonFinite(TrainerError):
    """The loss or gradient is NaN or infinite. Nothing was changed."""


class OutOfMemory(TrainerError):
    """The work does not fit, even one sample at a time."""


class CallStopped(Exception):
    """A call ended early, because its caller was cancelled or it was preempted. It never leaves `Engine`."""
