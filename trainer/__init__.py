"""Plain PyTorch training that knows nothing of Solana or peers."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainer.distro.optimizer import Distro

__all__ = ["Distro"]


def __getattr__(name: str) -> "type[Distro]":
    # Torch takes seconds to import, and much of this package is used without it.
    if name == "Distro":
        from trainer.distro.optimizer import Distro

        return Distro
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
