"""Accounts as an RPC sends them, compressed or not."""

import base64
from dataclasses import dataclass
from typing import Any

import zstandard
from solders.account import Account
from solders.pubkey import Pubkey

PLAIN, COMPRESSED = "base64", "base64+zstd"
_LARGEST_ACCOUNT = 10 << 20
_LARGEST_WINDOW = 16 << 20


@dataclass(frozen=True)
class AccountAtSlot:
    """An account as it was at a slot. `account` is None if it did not exist."""

    slot: int
    account: Account | None


def decode_accounts(result: Any) -> list[AccountAtSlot]:
    """From a reply or a notification about one account or several. Raises `ValueError` for anything else."""
    match result:
        case {"context": {"slot": int(slot)}, "value": value}:
            values = value if isinstance(value, list) else [value]
            return [AccountAtSlot(slot, decode_account(each)) for each in values]
    raise ValueError("not a reply about accounts")


def decode_account(value: Any) -> Account | None:
    match value:
        # A notification shows a closed account as an empty one.
        case None | {"lamports": 0}:
            return None
        case {"lamports": int(lamports), "owner": str(owner), "data": [str(text), str(encoding)]}:
            if 0 < lamports < 2**64 and encoding in (PLAIN, COMPRESSED):
                data = base64.b64decode(text, validate=True)
                data = _decompress(data) if encoding == COMPRESSED else data
                return Account(lamports, data, Pubkey.from_string(owner), value.get("executable") is True)
    raise ValueError("not an account")


def _decompress(packed: bytes) -> bytes:
    """In pieces, because the size that a frame declares is only a claim."""
    data = bytearray()
    try:
        reader = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW).stream_reader(packed)
        while piece := reader.read(1 << 17):
            data += piece
            if len(data) > _LARGEST_ACCOUNT:
                raise ValueError("larger than any account")
    except zstandard.ZstdError as error:
        raise ValueError("not zstd") from error
    return bytes(data)
