"""What all of the client's calls share: a connection, a wallet and a way to send."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from solders.keypair import Keypair
from solders.pubkey import Pubkey
from solders.signature import Signature

from chain_client.chain.program_ids import Programs
from chain_client.chain.programs.coordinator.run import Run
from chain_client.chain.programs.prepared_tx import PreparedTx
from chain_client.chain.rpc.connection import Connection
from chain_client.chain.rpc.endpoint import Endpoint
from chain_client.chain.tx.fees import DEFAULT_CAP, Fees
from chain_client.chain.tx.sender import Sender
from chain_client.chain.wallet import load_wallet
from chain_client.errors import UserError

Key = Pubkey | str
ProgramName = Literal["coordinator", "authorizer", "treasurer", "mining_pool"]


@dataclass(frozen=True)
class Receipt:
    """What a transaction did, or in a dry run would do."""

    # None if nothing was sent: in a dry run, or for a claim when nothing is owed.
    signature: Signature | None
    # The tokens moved, in whole tokens: 0 and None if there were none.
    amount: Decimal
    mint: Pubkey | None
    # What the command would have shown before it asked.
    cautions: tuple[str, ...]


class ClientBase:
    def __init__(
        self,
        rpc: str = "localhost",
        wallet: Keypair | Path | str | None = None,
        *,
        ws_rpc: str | None = None,
        fallback_rpcs: Sequence[str] = (),
        priority_fee: int | None = None,
        max_priority_fee: int = DEFAULT_CAP,
        compute_unit_limit: int | None = None,
        program_ids: Mapping[ProgramName, Key] | None = None,
    ) -> None:
        self._wallet = wallet
        self._fees = Fees(priority_fee, max_priority_fee, compute_unit_limit)
        programs = Programs(**{name: to_key(key) for name, key in (program_ids or {}).items()})
        urls = [fallback_rpcs] if isinstance(fallback_rpcs, str) else fallback_rpcs
        fallbacks = [Endpoint.parse(url, suffix=f"-{place}") for place, url in enumerate(urls, 2)]
        self._connection = Connection(Endpoint.parse(rpc, ws_rpc), *fallbacks, programs=programs)

    async def __aenter__(self) -> Self:
        await self._connection.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._connection.__aexit__(*exception)

    @property
    def address(self) -> Pubkey:
        """The wallet's public key."""
        return self._sender.payer.pubkey()

    def _address_of(self, wallet: Key | None) -> Pubkey:
        return self.address if wallet is None else to_key(wallet)

    async def _run(self, run_id: str) -> Run:
        return await Run.find(self._connection, run_id)

    @cached_property
    def _sender(self) -> Sender:
        wallet = self._wallet
        if not isinstance(wallet, Keypair):
            wallet = load_wallet(None if wallet is None else Path(wallet))
        return Sender(self._connection, wallet, self._fees)

    async def _execute(self, transaction: PreparedTx, dry_run: bool) -> Receipt:
        signature = None
        if transaction.instructions:
            await transaction.require_sol(self._sender)
            if dry_run:
                await self._sender.simulate(transaction.instructions)
            else:
                signature = await self._sender.send(transaction.instructions)
        mint, cautions = transaction.mint, tuple(transaction.cautions)
        if mint is None:
            return Receipt(signature, Decimal(0), None, cautions)
        return Receipt(signature, mint.tokens(transaction.units), mint.address, cautions)


def optional_key(key: Key | None) -> Pubkey | None:
    return None if key is None else to_key(key)


def to_key(key: Key) -> Pubkey:
    try:
        return key if isinstance(key, Pubkey) else Pubkey.from_string(key.strip())
    except ValueError:
        # The text is not quoted: it may be a secret key, pasted by mistake.
        raise UserError("that is not a public key; give 32 bytes in base58, about 44 characters") from None
