"""A Python client for Psyche."""

from importlib import import_module
from typing import TYPE_CHECKING

from chain_client.errors import UserError
from chain_client.protocol.layout import decode_coordinator

__all__ = ["Client", "OutcomeUnknown", "PoolInfo", "Position", "Receipt", "UserError", "decode_coordinator"]

if TYPE_CHECKING:
    from chain_client.chain.errors import OutcomeUnknown
    from chain_client.chain.pool_summary import PoolInfo, Position
    from chain_client.client import Client, Receipt
else:
    # Solana's libraries are slow to import, and decoding an account needs none of them.
    _LATE = {
        "Client": "client",
        "Receipt": "client",
        "OutcomeUnknown": "chain.errors",
        "PoolInfo": "chain.pool_summary",
        "Position": "chain.pool_summary",
    }

    def __getattr__(name: str) -> type:
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LATE[name]}"), name)
