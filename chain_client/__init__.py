"""A Python client for Psyche."""

from chain_client.protocol.layout import decode_coordinator

__all__ = ["decode_coordinator"]
