"""Peers: finding them, and exchanging signed results and checkpoints with them."""
