"""Plain PyTorch training that knows nothing of Solana or peers."""
