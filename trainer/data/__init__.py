"""Numbered samples of tokens. Nothing here imports torch."""

from trainer.data.local import LocalTokens, token_bytes
from trainer.data.samples import ENDLESS, IGNORED, Batch, Samples

__all__ = ["ENDLESS", "IGNORED", "Batch", "LocalTokens", "Samples", "token_bytes"]
