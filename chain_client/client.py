"""An async client for scripts. It runs the commands' own checks, but prints nothing and never asks."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from solders.keypair import Keypair
from solders.pubkey import Pubkey
from solders.signature import Signature

from chain_client.chain import pool_authority, pool_lending
from chain_client.chain.amounts import Amount
from chain_client.chain.connection import Connection
from chain_client.chain.coordinator import Run
from chain_client.chain.endpoint import Endpoint
from chain_client.chain.errors import ProgramError
from chain_client.chain.fees import DEFAULT_CAP, Fees
from chain_client.chain.pool import list_pools, read_pool
from chain_client.chain.pool_summary import PoolInfo, Position, position, summarise
from chain_client.chain.programs import Programs
from chain_client.chain.proposal import Proposal
from chain_client.chain.sender import Sender
from chain_client.chain.treasurer import Treasury
from chain_client.chain.wallet import load_wallet
from chain_client.errors import UserError
from chain_client.protocol.state import CoordinatorAccount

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


class Client:
    """Use it in `async with`. Amounts are in whole tokens, both ways. Calls may run concurrently.

    A call that sends returns once confirmed. Every `UserError` but `OutcomeUnknown` means that nothing was
    done. The wallet is found as the commands find it, and only when it is first needed.
    """

    def __init__(
        self,
        rpc: str = "localhost",
        wallet: Keypair | Path | str | None = None,
        *,
        ws_rpc: str | None = None,
        priority_fee: int | None = None,
        max_priority_fee: int = DEFAULT_CAP,
        compute_unit_limit: int | None = None,
        program_ids: Mapping[ProgramName, Key] | None = None,
    ) -> None:
        self._wallet = wallet
        self._fees = Fees(priority_fee, max_priority_fee, compute_unit_limit)
        programs = Programs(**{name: _key(key) for name, key in (program_ids or {}).items()})
        self._connection = Connection(Endpoint.parse(rpc, ws_rpc), programs=programs)

    async def __aenter__(self) -> Self:
        await self._connection.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._connection.__aexit__(*exception)

    @property
    def address(self) -> Pubkey:
        """The wallet's."""
        return self._sender.payer.pubkey()

    # Runs

    async def read_run(self, run_id: str) -> CoordinatorAccount:
        return await (await Run.find(self._connection, run_id)).read()

    async def follow_run(self, run_id: str) -> AsyncGenerator[CoordinatorAccount, None]:
        """The current state, then each newer one seen, through any outage. States can be skipped."""
        async with aclosing((await Run.find(self._connection, run_id)).follow()) as states:
            async for state in states:
                yield state

    async def claim_run(self, run_id: str, *, dry_run: bool = False) -> Receipt:
        """Take what this wallet has earned by training, as far as the run's vault can pay."""
        treasury = await Treasury.require(await Run.find(self._connection, run_id))
        return await self._carry_out(await treasury.claim(self.address), dry_run)

    async def fund_run(self, run_id: str, amount: Amount, *, dry_run: bool = False) -> Receipt:
        """Add to the vault that pays a run's clients. The tokens cannot be taken back."""
        treasury = await Treasury.require(await Run.find(self._connection, run_id))
        return await self._carry_out(await treasury.top_up(self.address, amount), dry_run)

    # Pools

    async def list_pools(self) -> list[PoolInfo]:
        return [summarise(pool) for pool in await list_pools(self._connection)]

    async def read_pool(self, index: int) -> PoolInfo:
        return summarise(await read_pool(self._connection, index))

    async def position(self, index: int, wallet: Key | None = None) -> Position:
        """This wallet's place in a pool, or another's."""
        pool = await read_pool(self._connection, index)
        return position(pool, await pool.lender(self.address if wallet is None else _key(wallet)))

    async def deposit(self, index: int, amount: Amount, *, dry_run: bool = False) -> Receipt:
        """A deposit cannot be withdrawn, and the pool's authority can take it."""
        pool = await read_pool(self._connection, index)
        try:
            return await self._carry_out(await pool_lending.deposit(pool, self.address, amount), dry_run)
        except ProgramError as error:
            if error.name != "AccountAlreadyInUse":
                raise
        # A concurrent first deposit opened the wallet's account, which made this one fail as a whole.
        return await self._carry_out(await pool_lending.deposit(pool, self.address, amount), dry_run)

    async def claim_pool(self, index: int, amount: Amount | None = None, *, dry_run: bool = False) -> Receipt:
        """Without an amount, all that can be claimed now."""
        pool = await read_pool(self._connection, index)
        return await self._carry_out(await pool_lending.claim(pool, self.address, amount), dry_run)

    async def create_pool(
        self, index: int, mint: Key, *, cap: Amount = 0, metadata: str = "", dry_run: bool = False
    ) -> Receipt:
        """This wallet becomes its authority."""
        proposal = await pool_authority.create(
            self._connection, self.address, index, _key(mint), cap, metadata
        )
        return await self._carry_out(proposal, dry_run)

    async def update_pool(
        self,
        index: int,
        *,
        cap: Amount | None = None,
        frozen: bool | None = None,
        metadata: str | None = None,
        reward_mint: Key | None = None,
        dry_run: bool = False,
    ) -> Receipt:
        """A `reward_mint` enables claiming, which cannot be undone."""
        pool = await read_pool(self._connection, index)
        mint = None if reward_mint is None else _key(reward_mint)
        proposal = await pool_authority.update(
            pool, self.address, cap=cap, frozen=frozen, metadata=metadata, reward_mint=mint
        )
        return await self._carry_out(proposal, dry_run)

    async def extract(self, index: int, amount: Amount | None = None, *, dry_run: bool = False) -> Receipt:
        """Take deposits out, as the authority. Without an amount, all that the vault holds."""
        pool = await read_pool(self._connection, index)
        return await self._carry_out(await pool_authority.extract(pool, self.address, amount), dry_run)

    async def fund_pool(
        self, index: int, amount: Amount, *, reward_mint: Key | None = None, dry_run: bool = False
    ) -> Receipt:
        """Pay rewards in. The first time, the authority gives `reward_mint`, which enables claiming."""
        pool = await read_pool(self._connection, index)
        mint = None if reward_mint is None else _key(reward_mint)
        return await self._carry_out(await pool_authority.fund(pool, self.address, amount, mint), dry_run)

    @cached_property
    def _sender(self) -> Sender:
        wallet = self._wallet
        if not isinstance(wallet, Keypair):
            wallet = load_wallet(None if wallet is None else Path(wallet))
        return Sender(self._connection, wallet, self._fees)

    async def _carry_out(self, proposal: Proposal, dry_run: bool) -> Receipt:
        signature = None
        if proposal.instructions:
            await proposal.require_sol(self._sender)
            if dry_run:
                await self._sender.simulate(proposal.instructions)
            else:
                signature = await self._sender.send(proposal.instructions)
        mint, cautions = proposal.mint, tuple(proposal.cautions)
        if mint is None:
            return Receipt(signature, Decimal(0), None, cautions)
        return Receipt(signature, mint.tokens(proposal.units), mint.address, cautions)


def _key(key: Key) -> Pubkey:
    try:
        return key if isinstance(key, Pubkey) else Pubkey.from_string(key.strip())
    except ValueError:
        # The text is not quoted: it may be a secret key, pasted by mistake.
        raise UserError("that is not a public key; give 32 bytes in base58, about 44 characters") from None
