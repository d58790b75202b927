"""Readers of what the node and the chain report."""
