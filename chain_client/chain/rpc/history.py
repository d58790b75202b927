"""Reading an address's past transactions."""

import base64
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from solders.instruction import CompiledInstruction
from solders.pubkey import Pubkey
from solders.signature import Signature
from solders.transaction import VersionedTransaction

from chain_client.chain.rpc.connection import CONFIRMED, Connection

_LARGEST = 2**53  # far past any slot or time, and exact in every JSON reader


@dataclass(frozen=True)
class Listed:
    signature: Signature
    succeeded: bool
    slot: int
    time: int | None  # on the chain's clock


@dataclass(frozen=True)
class Landed:
    signature: Signature
    slot: int
    # What the instructions index: the message's own keys, and then those from lookup tables.
    keys: list[Pubkey]
    instructions: list[CompiledInstruction]


async def signature_page(
    connection: Connection,
    address: Pubkey,
    size: int,
    before: Signature | None = None,
    until: Signature | None = None,
) -> list[Listed]:
    """Newest first, without `before` and `until` themselves. Empty at the end of the RPC's history."""
    ends = {name: str(end) for name, end in (("before", before), ("until", until)) if end is not None}
    options = {"limit": size, **CONFIRMED, **ends}
    page = await connection.call("getSignaturesForAddress", str(address), options, parse=_page)
    # An RPC that ignores `before` would be asked for ever.
    return [] if any(entry.signature == before for entry in page) else page


async def signature_pages(
    connection: Connection, address: Pubkey, page_size: int, until: Signature | None = None
) -> AsyncGenerator[list[Listed], None]:
    """Newest first, back to `until` (exclusive) or as far as the RPC's history goes. One request a page."""
    before = None
    while page := await signature_page(connection, address, page_size, before, until):
        before = page[-1].signature
        yield page


async def read_transaction(connection: Connection, signature: Signature) -> Landed | None:
    """None if the RPC does not have it."""
    options = {"encoding": "base64", "maxSupportedTransactionVersion": 0, **CONFIRMED}
    return await connection.call("getTransaction", str(signature), options, parse=_landed)


def _page(result: Any) -> list[Listed]:
    if not isinstance(result, list):
        raise ValueError("not a list")
    return [_listed(each) for each in result]


def _listed(entry: Any) -> Listed:
    slot, time = entry["slot"], entry.get("blockTime")
    if not all(isinstance(number, int) and abs(number) < _LARGEST for number in (slot, time or 0)):
        raise ValueError("not a slot and a time")
    return Listed(Signature.from_string(entry["signature"]), entry.get("err") is None, slot, time or None)


def _landed(result: Any) -> Landed | None:
    match result:
        case None:
            return None
        case {"slot": int(slot), "transaction": [str(text), "base64"]}:
            transaction = VersionedTransaction.from_bytes(base64.b64decode(text, validate=True))
            loaded = (result.get("meta") or {}).get("loadedAddresses") or {"writable": [], "readonly": []}
            looked_up = map(Pubkey.from_string, [*loaded["writable"], *loaded["readonly"]])
            keys = [*transaction.message.account_keys, *looked_up]
            return Landed(transaction.signatures[0], slot, keys, transaction.message.instructions)
    raise ValueError("not a transaction")
