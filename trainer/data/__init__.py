"""Numbered samples of tokens. Nothing here imports torch."""

from trainer.data.samples import ENDLESS, IGNORED, Batch, Samples
from trainer.data.token_files import LocalTokens, token_bytes

__all__ = ["ENDLESS", "IGNORED", "Batch", "LocalTokens", "Samples", "token_bytes"]
