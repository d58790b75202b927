"""The client's calls about a run and its rewards."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from decimal import Decimal

from solders.pubkey import Pubkey
from solders.signature import Signature

from chain_client.chain.amounts import Amount
from chain_client.chain.programs import run_admin
from chain_client.chain.programs.coordinator.checkpoint import report_upload
from chain_client.chain.programs.treasurer import Treasury
from chain_client.client.session import ClientBase, Key, Receipt
from chain_client.errors import UserError
from chain_client.protocol.state import CoordinatorAccount


@dataclass(frozen=True)
class RunRewards:
    """One wallet's rewards, in whole tokens. `claimable` is the part of `owed` that the vault can pay."""

    mint: Pubkey
    earned: Decimal
    claimed: Decimal
    owed: Decimal
    claimable: Decimal


class RunMethods(ClientBase):
    async def read_run(self, run_id: str) -> CoordinatorAccount:
        return await (await self._run(run_id)).read()

    async def follow_run(self, run_id: str) -> AsyncGenerator[CoordinatorAccount, None]:
        """The current state, then each newer one seen, through any outage. States can be skipped."""
        async with aclosing((await self._run(run_id)).follow()) as states:
            async for state in states:
                yield state

    async def claim_run(self, run_id: str, *, dry_run: bool = False) -> Receipt:
        """Take what this wallet has earned by training, as far as the run's vault can pay."""
        treasury = await Treasury.require(await self._run(run_id))
        return await self._execute(await treasury.claim(self.address), dry_run)

    async def fund_run(self, run_id: str, amount: Amount, *, dry_run: bool = False) -> Receipt:
        """Add to the vault that pays a run's clients. The tokens cannot be taken back."""
        treasury = await Treasury.require(await self._run(run_id))
        return await self._execute(await treasury.top_up(self.address, amount), dry_run)

    async def run_rewards(self, run_id: str, wallet: Key | None = None) -> RunRewards:
        """The rewards of `wallet`, which defaults to this one."""
        treasury = await Treasury.require(await self._run(run_id))
        found = await treasury.rewards(self._address_of(wallet))
        amounts = map(treasury.mint.tokens, (found.earned, found.claimed, found.owed, found.claimable))
        return RunRewards(treasury.mint.address, *amounts)

    async def set_rates(
        self, run_id: str, *, earning: Amount | None = None, slashing: Amount | None = None
    ) -> Signature:
        """From the next epoch on. In whole tokens, or in points if the run has no treasurer."""
        if earning is None and slashing is None:
            raise UserError("there is nothing to change; give earning, slashing, or both")
        return await run_admin.set_rates(self._sender, await self._run(run_id), earning, slashing)

    async def pause_run(self, run_id: str) -> Signature:
        """A pause in mid-epoch cancels that epoch's rewards."""
        return await run_admin.set_paused(self._sender, await self._run(run_id), True)

    async def resume_run(self, run_id: str) -> Signature:
        """Also starts a run that has never been started."""
        return await run_admin.set_paused(self._sender, await self._run(run_id), False)

    async def close_run(self, run_id: str, *, dry_run: bool = False) -> Receipt:
        """Delete a halted run, and take back its rent."""
        return await self._execute(await run_admin.closing(await self._run(run_id), self.address), dry_run)

    async def tick(self, run_id: str) -> Signature:
        return await self._sender.send([(await self._run(run_id)).tick(self.address)])

    async def checkpoint(self, run_id: str, repo: str, revision: str | None = None) -> Signature:
        """Tell a run where its model was uploaded. Only a client of the epoch may."""
        return await report_upload(self._sender, run_id, repo, revision)
