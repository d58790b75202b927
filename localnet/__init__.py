"""A Solana network on one machine."""
