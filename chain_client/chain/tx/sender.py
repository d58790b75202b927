"""Simulating, signing and sending, without ever paying twice."""

import asyncio
import base64
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from solders.hash import Hash
from solders.instruction import Instruction
from solders.keypair import Keypair
from solders.message import Message
from solders.pubkey import Pubkey
from solders.signature import Signature
from solders.transaction import Transaction

from chain_client.chain.errors import (
    InsufficientFunds,
    OutcomeUnknown,
    RpcRejected,
    RpcUnavailable,
    TransactionExpired,
)
from chain_client.chain.funds import SIGNATURE_FEE, format_sol, too_poor
from chain_client.chain.rpc.connection import MAINNET, Connection
from chain_client.chain.tx.confirm import (
    Expired,
    Outcome,
    is_confirmed,
    poll_pauses,
    read_status,
    send_and_confirm,
)
from chain_client.chain.tx.errors import decode_tx_error
from chain_client.chain.tx.fees import Budgets, Fees
from chain_client.errors import UserError

MAX_TRANSACTION_BYTES = 1232
BLOCKHASH_SECONDS = 20.0  # a third of its life
_SIGNINGS = 3


@dataclass(frozen=True)
class _Blockhash:
    value: Hash
    last_valid_height: int
    fetched: float

    @classmethod
    def of(cls, fetched: float, result: Any) -> "_Blockhash":
        match result:
            case {"value": {"blockhash": str(text), "lastValidBlockHeight": int(height)}}:
                return cls(Hash.from_string(text), height, fetched)
        raise ValueError("not a blockhash")


class Sender:
    """Safe to call concurrently.

    `routine` is for transactions that are harmless to repeat, such as ticks and witnesses. It saves a request
    by believing the RPC's preflight check, and raises `RpcUnavailable` in place of `OutcomeUnknown`.
    `announce` is given each signature just before its transaction first leaves.
    """

    def __init__(
        self,
        connection: Connection,
        payer: Keypair,
        fees: Fees | None = None,
        *,
        idempotent: bool = False,
        announce: Callable[[Signature], None] = lambda _: None,
    ) -> None:
        self.connection = connection
        self.payer = payer
        self.last_landed: Signature | None = None
        self.unsettled: set[Signature] = set()  # sent, and not yet known to have landed or not
        self._idempotent = idempotent
        self._announce = announce
        self._budgets = Budgets(connection, fees or Fees())
        self._blockhash: _Blockhash | None = None
        self._fetching = asyncio.Lock()

    async def fee(self, instructions: Sequence[Instruction]) -> int:
        """The most that sending them would cost now, in lamports, with the priority fee and without rent."""
        return (await self._compose(instructions))[1]

    async def simulate(self, instructions: Sequence[Instruction]) -> int:
        """Raises what `send` would, or returns what `fee` does. Nothing is signed, so nothing can land."""
        message, fee = await self._compose(instructions)
        encoded = base64.b64encode(bytes(Transaction.new_unsigned(message))).decode()
        options = {"encoding": "base64", "commitment": "confirmed", "replaceRecentBlockhash": True}
        match await self.connection.call("simulateTransaction", encoded, options):
            case {"value": {"err": _} as report}:
                outcome = Outcome.of(report)
            case _:
                raise RpcUnavailable(f"the RPC at {self.connection.endpoint} cannot simulate; check --rpc")
        if outcome.error is not None:
            raise await self._refusal(outcome, instructions, fee)
        return fee

    async def send(
        self, instructions: Sequence[Instruction], extra_signers: Sequence[Keypair] = ()
    ) -> Signature:
        """Returns once confirmed. Every error but `OutcomeUnknown` means that nothing was done.

        A cancelled call stops resending, but what it left in `unsettled` may still land.
        """
        refusal = None
        for _ in range(_SIGNINGS):
            if not self._idempotent:
                await self.simulate(instructions)
            message, fee = await self._compose(instructions)
            blockhash = await self._recent_blockhash()
            transaction = Transaction([self.payer, *extra_signers], message, blockhash.value)
            outcome = await self._deliver(transaction, blockhash.last_valid_height)
            if isinstance(outcome, Expired):
                self._blockhash, refusal = None, outcome.refusal or refusal
            elif outcome.error is not None:
                raise await self._refusal(outcome, instructions, fee)
            else:
                self.last_landed = transaction.signatures[0]
                return self.last_landed
        expired = f"nothing was done: the transaction expired {_SIGNINGS} times before it landed"
        if refusal:
            raise TransactionExpired(f"{expired}, and when it was sent, {refusal}")
        raise TransactionExpired(f"{expired}; try again, with a higher --priority-fee or another --rpc")

    async def _deliver(self, transaction: Transaction, last_valid_height: int) -> Outcome | Expired:
        signature = transaction.signatures[0]
        self._announce(signature)
        if self._idempotent:
            try:
                return await send_and_confirm(
                    self.connection, transaction, last_valid_height, trust_preflight=True
                )
            except OutcomeUnknown as unknown:
                raise RpcUnavailable(str(unknown)) from None
        self.unsettled.add(signature)
        try:
            outcome = await send_and_confirm(self.connection, transaction, last_valid_height)
        except asyncio.CancelledError as cancelled:
            cancelled.add_note(str(OutcomeUnknown(signature, "the wait was cancelled")))
            raise
        self.unsettled.discard(signature)
        return outcome

    async def _compose(self, instructions: Sequence[Instruction]) -> tuple[Message, int]:
        budget = await self._budgets.next(instructions)
        # The budget goes last, so that errors index the caller's instructions.
        message = Message([*instructions, *budget.instructions], self.payer.pubkey())
        if (size := len(bytes(Transaction.new_unsigned(message)))) > MAX_TRANSACTION_BYTES:
            raise ValueError(f"a transaction holds {MAX_TRANSACTION_BYTES} bytes, and this one has {size}")
        return message, message.header.num_required_signatures * SIGNATURE_FEE + budget.most_fee

    async def _recent_blockhash(self) -> _Blockhash:
        async with self._fetching:
            if self._blockhash is None or time.monotonic() - self._blockhash.fetched > BLOCKHASH_SECONDS:
                asked = time.monotonic()
                self._blockhash = await self.connection.call(
                    "getLatestBlockhash", {"commitment": "confirmed"}, parse=partial(_Blockhash.of, asked)
                )
            return self._blockhash

    async def _refusal(self, outcome: Outcome, instructions: Sequence[Instruction], fee: int) -> UserError:
        wallet = self.payer.pubkey()
        error = decode_tx_error(outcome.error, outcome.logs, instructions, wallet, self.connection.programs)
        if not isinstance(error, InsufficientFunds):
            return error
        try:
            balance, reserve = await self.connection.balance(wallet), await self.connection.rent(0)
        except RpcUnavailable:
            return error
        needs = f"the fee is {format_sol(fee)}, and a wallet must keep {format_sol(reserve)}"
        more = " besides the rent of any new account" if balance >= fee + reserve else ""
        return too_poor(wallet, f"has {format_sol(balance)}, which is too little: {needs}{more}")


async def airdrop(connection: Connection, address: Pubkey, lamports: int) -> Signature:
    """Ask a test network's faucet for money, and wait until it has arrived."""
    if await connection.cluster_name() == MAINNET:
        raise UserError(f"{MAINNET} has no faucet; send SOL to {address} from another wallet")
    if await connection.balance(address) + lamports < (rent := await connection.rent(0)):
        raise UserError(f"an account must hold at least {format_sol(rent)} for its rent; ask for more")
    remedy = "ask for less, or try again later"
    try:
        signature = (await connection.rpc.request_airdrop(address, lamports)).value
    except RpcRejected as refusal:
        raise UserError(f"no airdrop: {refusal.cause}; {remedy}") from None
    for pause in poll_pauses(connection):
        await asyncio.sleep(pause)
        _, status = await read_status(connection, signature)
        if status and is_confirmed(status):
            if status.err is not None:
                raise UserError(f"the faucet's transfer failed; {remedy}")
            connection.require_slot(status.slot)
            return signature
    raise OutcomeUnknown(signature, "the faucet's transfer was not confirmed")
