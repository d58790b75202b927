"""Signing a transaction, and seeing it through to confirmation."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from solana.rpc.commitment import Confirmed
from solana.rpc.types import TxOpts
from solders.compute_budget import set_compute_unit_limit
from solders.hash import Hash
from solders.instruction import Instruction
from solders.keypair import Keypair
from solders.pubkey import Pubkey
from solders.signature import Signature
from solders.transaction import Transaction
from solders.transaction_status import TransactionConfirmationStatus, TransactionStatus

from chain_client.chain.connection import MAINNET, Connection
from chain_client.chain.errors import RpcRefusal, RpcUnavailable, TransactionExpired
from chain_client.chain.funds import format_sol
from chain_client.chain.rejection import explain
from chain_client.errors import UserError

MAX_TRANSACTION_BYTES = 1232
RESEND_SECONDS = 2.0
# Longer than a blockhash lives, so it is reached only when the RPC is down or the chain has stopped.
GIVE_UP_SECONDS = 120.0
_UNITS_PER_INSTRUCTION = 200_000
_MOST_UNITS = 1_400_000
_DISTINCT_LIMITS = 20_000


@dataclass(frozen=True)
class _Blockhash:
    value: Hash
    last_valid_height: int
    fetched: float


class _StaleBlockhash(Exception):
    """The cluster never accepted the transaction, and its blockhash has expired."""


class Sender:
    """Safe to call concurrently. A cancelled call stops resending, but what was sent may still land."""

    def __init__(self, connection: Connection, payer: Keypair) -> None:
        self.connection = connection
        self.payer = payer
        # A blockhash lasts a minute of chain time, which on a fast local network is under a second.
        self._reuse_seconds = 0.2 if connection.endpoint.is_loopback else 15.0
        self._blockhash: _Blockhash | None = None
        self._fetching = asyncio.Lock()
        self._serials = itertools.count(random.randrange(_DISTINCT_LIMITS))

    async def send(
        self, instructions: Sequence[Instruction], extra_signers: Sequence[Keypair] = ()
    ) -> Signature:
        """Returns once confirmed. The transaction is simulated first, so a refusal usually costs no fee."""
        for _ in range(3):
            blockhash = await self._recent_blockhash()
            transaction = self._sign(instructions, extra_signers, blockhash.value)
            try:
                error = await self._land(transaction, blockhash.last_valid_height)
            except _StaleBlockhash:
                self._blockhash = None
                continue
            if error is not None:
                raise explain(error, instructions, self.payer.pubkey())
            return transaction.signatures[0]
        raise TransactionExpired(f"{self.connection.endpoint} hands out expired blockhashes; check --rpc")

    def _sign(
        self, instructions: Sequence[Instruction], extra_signers: Sequence[Keypair], blockhash: Hash
    ) -> Transaction:
        # The cluster drops a transaction whose bytes it has seen. A varying limit costs nothing and tells
        # ours apart. It goes last so that errors index the caller's instructions.
        units = min(_UNITS_PER_INSTRUCTION * len(instructions), _MOST_UNITS - _DISTINCT_LIMITS)
        limit = set_compute_unit_limit(units + next(self._serials) % _DISTINCT_LIMITS)
        transaction = Transaction.new_signed_with_payer(
            [*instructions, limit], self.payer.pubkey(), [self.payer, *extra_signers], blockhash
        )
        if (size := len(bytes(transaction))) > MAX_TRANSACTION_BYTES:
            raise ValueError(f"a transaction holds {MAX_TRANSACTION_BYTES} bytes, and this one has {size}")
        return transaction

    async def _recent_blockhash(self) -> _Blockhash:
        async with self._fetching:
            if self._blockhash is None or time.monotonic() - self._blockhash.fetched > self._reuse_seconds:
                asked = time.monotonic()
                latest = (await self.connection.rpc.get_latest_blockhash()).value
                self._blockhash = _Blockhash(latest.blockhash, latest.last_valid_block_height, asked)
            return self._blockhash

    async def _land(self, transaction: Transaction, last_valid_height: int) -> Any:
        """The transaction's error, or None if it succeeded."""
        signature = transaction.signatures[0]
        refusal = await self._submit(transaction, simulate=True)
        accepted, submitted = refusal is None, time.monotonic()
        for pause in _poll_pauses(self.connection):
            # An RPC node that lags may simply not know the blockhash yet.
            if refusal not in (None, "BlockhashNotFound"):
                return refusal
            await asyncio.sleep(pause)
            with suppress(RpcUnavailable):
                due = not accepted or time.monotonic() - submitted > RESEND_SECONDS
                # The height is read first: no status after that proves that it can no longer land.
                expired = due and (await self.connection.rpc.get_block_height()).value > last_valid_height
                status = await _status(self.connection, signature, search_history=expired)
                if status and _is_confirmed(status):
                    return _error_of(status)
                if expired and not status:
                    if not accepted:
                        raise _StaleBlockhash
                    raise TransactionExpired("the transaction expired before it landed; try again")
                if due and not status:
                    refusal = await self._submit(transaction, simulate=not accepted)
                    accepted, submitted = accepted or refusal is None, time.monotonic()
        raise _unconfirmed(self.connection, signature)

    async def _submit(self, transaction: Transaction, simulate: bool) -> Any:
        """The simulation's error, or None if the cluster may now have the transaction."""
        options = TxOpts(skip_preflight=not simulate, preflight_commitment=Confirmed)
        try:
            await self.connection.rpc.send_raw_transaction(bytes(transaction), options)
        except RpcRefusal as refusal:
            error = refusal.data.get("err") if isinstance(refusal.data, dict) else None
            if error is None:
                raise
            return None if error == "AlreadyProcessed" else error
        except RpcUnavailable:
            pass  # Only the reply may have been lost. The signature's status will tell.
        return None


async def airdrop(connection: Connection, address: Pubkey, lamports: int) -> Signature:
    """Ask a test network's faucet for money, and wait until it has arrived."""
    if await connection.cluster_name() == MAINNET:
        raise UserError(f"{MAINNET} has no faucet; send SOL to {address} from another wallet")
    if await connection.balance(address) + lamports < (rent := await connection.rent(0)):
        raise UserError(f"an account must hold at least {format_sol(rent)} for its rent; ask for more")
    remedy = "ask for less, or try again later"
    try:
        signature = (await connection.rpc.request_airdrop(address, lamports)).value
    except RpcRefusal as refusal:
        raise UserError(f"no airdrop: {refusal.cause}; {remedy}") from None
    for pause in _poll_pauses(connection):
        await asyncio.sleep(pause)
        if (status := await _status(connection, signature)) and _is_confirmed(status):
            if status.err is not None:
                raise UserError(f"the faucet's transfer failed; {remedy}")
            return signature
    raise _unconfirmed(connection, signature)


def _poll_pauses(connection: Connection) -> Iterator[float]:
    """A local network confirms at once. A public one takes about a second, and counts our requests."""
    pause, longest = (0.002, 0.25) if connection.endpoint.is_loopback else (0.8, 2.0)
    deadline = time.monotonic() + GIVE_UP_SECONDS
    while time.monotonic() < deadline:
        yield pause
        pause = min(pause * 1.5, longest)


async def _status(
    connection: Connection, signature: Signature, search_history: bool = False
) -> TransactionStatus | None:
    statuses = (await connection.rpc.get_signature_statuses([signature], search_history)).value
    return statuses[0] if statuses else None


def _is_confirmed(status: TransactionStatus) -> bool:
    settled = (TransactionConfirmationStatus.Confirmed, TransactionConfirmationStatus.Finalized)
    return status.confirmation_status is not None and status.confirmation_status in settled


def _error_of(status: TransactionStatus) -> Any:
    return json.loads(status.to_json())["err"]


def _unconfirmed(connection: Connection, signature: Signature) -> RpcUnavailable:
    return RpcUnavailable(
        f"the RPC at {connection.endpoint} did not confirm transaction {signature} in {GIVE_UP_SECONDS:g} s; "
        "it may have landed, so look before you send it again"
    )
