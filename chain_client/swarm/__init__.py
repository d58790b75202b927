"""Peers: finding them, and trading signed results and snapshots with them."""
