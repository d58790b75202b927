"""Reading an address's past transactions."""

import base64
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from solders.instruction import CompiledInstruction
from solders.pubkey import Pubkey
from solders.signature import Signature
from solders.transaction import VersionedTransaction

from chain_client.chain.connection import Connection


@dataclass(frozen=True)
class Listed:
    signature: Signature
    succeeded: bool


@dataclass(frozen=True)
class Landed:
    signature: Signature
    slot: int
    # What the instructions index: the message's own keys, and then those from lookup tables.
    keys: list[Pubkey]
    instructions: list[CompiledInstruction]


async def signature_pages(
    connection: Connection, address: Pubkey, page_size: int, until: Signature | None = None
) -> AsyncGenerator[list[Listed], None]:
    """Newest first, back to `until` (exclusive) or as far as the RPC remembers. One request a page."""
    options: dict[str, object] = {"commitment": "confirmed", "limit": page_size}
    if until is not None:
        options["until"] = str(until)
    while page := await connection.call("getSignaturesForAddress", str(address), options, parse=_page):
        if (oldest := str(page[-1].signature)) == options.get("before"):
            return
        options["before"] = oldest
        yield page


async def read_transaction(connection: Connection, signature: Signature) -> Landed | None:
    """None if the RPC does not have it."""
    options = {"encoding": "base64", "commitment": "confirmed", "maxSupportedTransactionVersion": 0}
    landed: Landed | None = await connection.call("getTransaction", str(signature), options, parse=_landed)
    return landed


def _page(result: Any) -> list[Listed]:
    if not isinstance(result, list):
        raise ValueError("not a list")
    return [Listed(Signature.from_string(each["signature"]), each.get("err") is None) for each in result]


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
