"""The client's calls about mining pools."""

from dataclasses import dataclass

from chain_client.chain.amounts import Amount
from chain_client.chain.errors import ProgramError
from chain_client.chain.programs.mining_pool import admin, lender
from chain_client.chain.programs.mining_pool.depositors import MAX_TRANSACTIONS, rank
from chain_client.chain.programs.mining_pool.state import list_pools, read_pool
from chain_client.chain.programs.mining_pool.summary import PoolInfo, Position, position, summarise
from chain_client.client.session import ClientBase, Key, Receipt, optional_key, to_key


@dataclass(frozen=True)
class Depositors:
    # Largest deposit first.
    positions: tuple[Position, ...]
    # Why some are missing, if any are.
    gap: str | None


class PoolMethods(ClientBase):
    async def list_pools(self) -> list[PoolInfo]:
        return [summarise(pool) for pool in await list_pools(self._connection)]

    async def read_pool(self, index: int) -> PoolInfo:
        return summarise(await read_pool(self._connection, index))

    async def position(self, index: int, wallet: Key | None = None) -> Position:
        """The deposit and rewards of `wallet`, which defaults to this one."""
        pool = await read_pool(self._connection, index)
        return position(pool, await pool.lender(self._address_of(wallet)))

    async def depositors(self, index: int, *, max_transactions: int = MAX_TRANSACTIONS) -> Depositors:
        """Found in the pool's history, at about three transactions a second on a remote RPC."""
        pool = await read_pool(self._connection, index)
        ranking = await rank(pool, max_transactions)
        # The search can take minutes, and the deposits found must not exceed the pool's total.
        pool = await read_pool(self._connection, index)
        return Depositors(tuple(position(pool, each) for each in ranking.lenders), ranking.gap_in(pool))

    async def deposit(self, index: int, amount: Amount, *, dry_run: bool = False) -> Receipt:
        """A deposit cannot be withdrawn, and the pool's authority can take it."""
        pool = await read_pool(self._connection, index)
        try:
            return await self._execute(await lender.deposit(pool, self.address, amount), dry_run)
        except ProgramError as error:
            if error.name != "AccountAlreadyInUse":
                raise
        # A concurrent first deposit opened the wallet's account, which made this one fail as a whole.
        return await self._execute(await lender.deposit(pool, self.address, amount), dry_run)

    async def claim_pool(self, index: int, amount: Amount | None = None, *, dry_run: bool = False) -> Receipt:
        """Without an amount, all that can be claimed now."""
        pool = await read_pool(self._connection, index)
        return await self._execute(await lender.claim(pool, self.address, amount), dry_run)

    async def create_pool(
        self, index: int, mint: Key, *, cap: Amount = 0, metadata: str = "", dry_run: bool = False
    ) -> Receipt:
        """This wallet becomes its authority."""
        transaction = await admin.create(self._connection, self.address, index, to_key(mint), cap, metadata)
        return await self._execute(transaction, dry_run)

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
        pool, mint = await read_pool(self._connection, index), optional_key(reward_mint)
        transaction = await admin.update(
            pool, self.address, cap=cap, frozen=frozen, metadata=metadata, reward_mint=mint
        )
        return await self._execute(transaction, dry_run)

    async def extract(self, index: int, amount: Amount | None = None, *, dry_run: bool = False) -> Receipt:
        """Take deposits out, as the authority. Without an amount, all that the vault holds."""
        pool = await read_pool(self._connection, index)
        return await self._execute(await admin.extract(pool, self.address, amount), dry_run)

    async def fund_pool(
        self, index: int, amount: Amount, *, reward_mint: Key | None = None, dry_run: bool = False
    ) -> Receipt:
        """Pay rewards in. The first time, the authority gives `reward_mint`, which enables claiming."""
        pool, mint = await read_pool(self._connection, index), optional_key(reward_mint)
        return await self._execute(await admin.fund(pool, self.address, amount, mint), dry_run)
