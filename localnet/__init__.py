"""A Solana network on one machine."""

from localnet.catalog import program_path

__all__ = ["program_path"]
