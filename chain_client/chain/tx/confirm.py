"""Seeing one signed transaction through to a known outcome.

Once signed bytes have left, no reply to a send is believed: it may answer a second copy of a transaction
whose first copy landed. Only two things settle the matter: a confirmed status, or no status at a node that
is past the last block in which the transaction could have landed.
"""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from solana.rpc.commitment import Confirmed, Finalized
from solana.rpc.types import TxOpts
from solders.signature import Signature
from solders.transaction import Transaction
from solders.transaction_status import TransactionConfirmationStatus, TransactionStatus

from chain_client.chain.errors import OutcomeUnknown, RpcRejected, RpcUnavailable
from chain_client.chain.rpc.connection import Connection

RESEND_SECONDS = 3.0
# Longer than a blockhash lives, so it is reached only when the RPC is down or the chain has stopped.
GIVE_UP_SECONDS = 150.0
_RESENDS_BETWEEN_HEIGHTS = 3


@dataclass(frozen=True)
class Outcome:
    """`error` is in the RPC's JSON form, and None on success."""

    error: Any = None
    logs: tuple[str, ...] = ()

    @classmethod
    def of(cls, report: Any) -> "Outcome":
        """From a simulation's result or a transaction's meta."""
        fields = report if isinstance(report, dict) else {}
        logs = fields.get("logs") or fields.get("logMessages")
        return cls(fields.get("err"), tuple(map(str, logs)) if isinstance(logs, list) else ())


@dataclass(frozen=True)
class Expired:
    """The transaction did not land and never will."""

    refusal: RpcUnavailable | None  # the last failure to send it, which may be why


async def send_and_confirm(
    connection: Connection, transaction: Transaction, last_valid_height: int, trust_preflight: bool = False
) -> Outcome | Expired:
    """Raises `OutcomeUnknown` if it cannot be told whether the transaction landed."""
    signature = transaction.signatures[0]
    submitted, resends, expired_by = time.monotonic(), 0, None
    last_refusal = None
    try:
        await _submit(connection, transaction, preflight=trust_preflight)
    except RpcUnavailable as failure:
        refusal = Outcome.of(failure.data if isinstance(failure, RpcRejected) else None)
        # A node that lags may simply not know the blockhash yet.
        if trust_preflight and refusal.error not in (None, "AlreadyProcessed", "BlockhashNotFound"):
            return refusal
        submitted, last_refusal = submitted - RESEND_SECONDS, failure
    for pause in poll_pauses(connection):
        await asyncio.sleep(pause)
        with suppress(RpcUnavailable):
            slot, status = await read_status(connection, signature, search_history=expired_by is not None)
            if status and is_confirmed(status):
                connection.require_slot(status.slot)
                return Outcome() if status.err is None else await _failure(connection, signature, status)
            if status:
                continue
            if expired_by is not None and slot >= expired_by:
                return Expired(last_refusal)
        if expired_by is None and time.monotonic() - submitted >= RESEND_SECONDS:
            submitted, resends = time.monotonic(), resends + 1
            try:
                await _submit(connection, transaction, preflight=False)
            except RpcUnavailable as failure:
                last_refusal = failure
            if resends % _RESENDS_BETWEEN_HEIGHTS == 0:
                with suppress(RpcUnavailable):
                    # One reply holds both numbers, so they cannot come from two nodes.
                    final = (await connection.rpc.get_epoch_info(Finalized)).value
                    expired_by = final.absolute_slot if final.block_height > last_valid_height else None
    raise OutcomeUnknown(signature, f"the RPC at {connection.endpoint} did not say in {GIVE_UP_SECONDS:g} s")


def poll_pauses(connection: Connection) -> Iterator[float]:
    """A local network confirms at once. A public one takes about a second, and counts our requests."""
    pause, longest = (0.002, 0.25) if connection.is_loopback else (1.5, 3.0)
    deadline = time.monotonic() + GIVE_UP_SECONDS
    while time.monotonic() < deadline:
        yield pause
        pause = min(pause * 1.5, longest)


async def read_status(
    connection: Connection, signature: Signature, search_history: bool = False
) -> tuple[int, TransactionStatus | None]:
    """With the slot that the answering node has reached."""
    reply = await connection.rpc.get_signature_statuses([signature], search_history)
    if len(reply.value) != 1:
        raise RpcUnavailable(f"the RPC at {connection.endpoint} did not answer what was asked; check --rpc")
    return reply.context.slot, reply.value[0]


def is_confirmed(status: TransactionStatus) -> bool:
    settled = (TransactionConfirmationStatus.Confirmed, TransactionConfirmationStatus.Finalized)
    return status.confirmation_status is not None and status.confirmation_status in settled


async def _submit(connection: Connection, transaction: Transaction, preflight: bool) -> None:
    options = TxOpts(skip_preflight=not preflight, preflight_commitment=Confirmed)
    await connection.rpc.send_raw_transaction(bytes(transaction), options)


async def _failure(connection: Connection, signature: Signature, status: TransactionStatus) -> Outcome:
    """The logs tell which program failed. They are worth one request."""
    logs: tuple[str, ...] = ()
    with suppress(RpcUnavailable, LookupError, TypeError):
        options = {"encoding": "base64", "commitment": "confirmed"}
        logs = Outcome.of((await connection.call("getTransaction", str(signature), options))["meta"]).logs
    return Outcome(json.loads(status.to_json())["err"], logs)
