"""A cluster's runs: the list of them, each one's state, and its history.

A run is its coordinator account. Its id only leads there, and can be taken again once the run is closed.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial

from solders.pubkey import Pubkey
from solders.signature import Signature

from chain_client.chain.errors import RunNotFound
from chain_client.chain.programs.coordinator.history import run_instruction_in
from chain_client.chain.programs.coordinator.list_runs import all_runs
from chain_client.chain.programs.coordinator.run import Run, instance_address
from chain_client.chain.programs.treasurer import Treasury
from chain_client.chain.rpc.accounts import AccountAtSlot
from chain_client.chain.rpc.history import Landed
from chain_client.concurrency import in_daemon_thread
from chain_client.errors import UserError
from chain_client.observe.dashboard import charts, documents
from chain_client.observe.dashboard.backfill import Backfill
from chain_client.observe.dashboard.cluster import Cluster
from chain_client.observe.dashboard.documents import CLOSED, UNREADABLE, Document
from chain_client.observe.dashboard.polling import Feed
from chain_client.observe.dashboard.store import SeenRun
from chain_client.observe.dashboard.tx_index import Claim, TxIndex
from chain_client.protocol.layout import AccountError

_MOST_IDS = 256
_RECENT_TRANSACTIONS = 20


class Runs:
    """Each method gives its document's contents, with `trouble` if they may be out of date."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._listing = cluster.feed(self._read_all, cluster.pace.survey_seconds)
        # Ids come from viewers, and need not exist.
        self._watch = lru_cache(_MOST_IDS)(partial(_Watch, cluster))
        self._histories: dict[Pubkey, _History] = {}

    async def listing(self) -> Document:
        return {"runs": await self._listing.look(), "trouble": self._listing.trouble}

    async def run(self, run_id: str, account: Pubkey | None) -> Document:
        """Without `account`, the run that has the id now, or else the last one that was seen to have it."""
        try:
            instance_address(run_id)
        except UserError as error:
            raise RunNotFound(str(error)) from None
        feed = self._watch(run_id).feed
        if (found := await feed.look()) is None or (account and found["account"] != str(account)):
            found = _closed(self._seen(run_id, account)) | {"detail": None}
        return {"run": found, "trouble": feed.trouble}

    async def history(self, run_id: str, account: Pubkey | None) -> Document:
        account = Pubkey.from_string((await self.run(run_id, account))["run"]["account"])
        if account not in self._histories:
            self._histories[account] = _History(self._cluster, account)
        history = self._histories[account]
        history.backfill.want()
        found = await history.feed.look()
        return {"history": found, "trouble": history.feed.trouble or history.backfill.trouble}

    def _seen(self, run_id: str, account: Pubkey | None) -> SeenRun:
        for seen in self._cluster.store.seen_runs(self._cluster.genesis):
            if seen.run_id == run_id and account in (None, seen.account):
                return seen
        raise RunNotFound(f"there is no such run at {self._cluster.connection.endpoint}")

    async def _read_all(self) -> list[Document]:
        runs = await all_runs(self._cluster.connection)
        accounts = [run.account_address for run in runs]
        readings = await self._cluster.connection.read_many(accounts, compressed=True)
        found = await asyncio.to_thread(_summaries, runs, readings)
        seen = self._cluster.store.seen_runs(self._cluster.genesis)
        found += [_closed(run) for run in seen if run.account not in accounts]
        return sorted(found, key=lambda run: run["run_id"])


def _summaries(runs: Sequence[Run], readings: Sequence[AccountAtSlot]) -> list[Document]:
    found = []
    for run, reading in zip(runs, readings, strict=True):
        try:
            if reading.account:
                found.append(documents.summary(run, run.decode(reading.account).state))
        except AccountError as error:
            found.append(documents.stateless(run.run_id, run.account_address, UNREADABLE, "", str(error)))
    return found


def _closed(seen: SeenRun) -> Document:
    return documents.stateless(seen.run_id, seen.account, CLOSED, seen.name)


class _Watch:
    """Whichever run has one id. The feed holds None while there is none."""

    def __init__(self, cluster: Cluster, run_id: str) -> None:
        self._cluster, self._run_id = cluster, run_id
        self._found: tuple[Run, Treasury | None] | None = None
        self._last: tuple[AccountAtSlot, Document] | None = None
        self.feed = cluster.feed(self._read, cluster.pace.run_seconds)

    async def _read(self) -> Document | None:
        if self._found and (document := await self._describe(*self._found)):
            return document
        self._found = self._last = None
        with suppress(RunNotFound):
            run = await Run.find(self._cluster.connection, self._run_id)
            treasury = await Treasury.find(run)
            await self._cluster.confirm()
            self._found = run, treasury
            return await self._describe(run, treasury)
        return None

    async def _describe(self, run: Run, treasury: Treasury | None) -> Document | None:
        reading = await run.connection.read(run.account_address, compressed=True)
        # Anyone can send lamports to a closed account, which leaves an empty one there.
        if reading.account is None or not reading.account.data:
            return None
        if self._last and (reading.slot < self._last[0].slot or reading.account == self._last[0].account):
            return self._last[1]
        state = run.decode(reading.account).state
        if state.coordinator.run_id != run.run_id:
            return None
        step = state.coordinator.progress.step
        seen = SeenRun(run.account_address, run.run_id, state.metadata.name, step, reading.slot)
        self._cluster.store.remember(self._cluster.genesis, seen)
        self._last = (
            reading,
            documents.summary(run, state) | {"detail": documents.detail(run, state, treasury)},
        )
        return self._last[1]


class _History:
    def __init__(self, cluster: Cluster, account: Pubkey) -> None:
        self._cluster, self._trail = cluster, TxIndex(cluster.store, cluster.genesis, account)
        self._drawn: tuple[object, Document] = (None, {})
        self.backfill = Backfill(cluster, self._trail, self._record)
        self.feed = Feed(cluster.tasks, self._describe, lifetime=0.5)

    def _record(self, signature: Signature, landed: Landed) -> None:
        self._trail.record(
            signature, run_instruction_in(landed, self._cluster.connection.programs, self._trail.address)
        )

    async def _describe(self) -> Document:
        trail, cluster = self._trail, self._cluster
        seen = next(run for run in cluster.store.seen_runs(cluster.genesis) if run.account == trail.address)
        # A step takes a transaction, which bounds how far the run has gone since it was seen.
        last_step, coverage = seen.step + trail.count_since(seen.slot), trail.coverage()
        found = {
            "account": str(trail.address),
            "status": self.backfill.status(),
            "listed": coverage.listed,
            "unread": coverage.unread,
            "transactions": trail.recent(_RECENT_TRANSACTIONS),
        }
        if self._drawn[0] != (basis := (coverage, last_step)):
            self._drawn = basis, await in_daemon_thread(_digest, trail.claims(), last_step)
        return found | self._drawn[1]


def _digest(claims: Sequence[Claim], last_step: int) -> Document:
    return {"signers": charts.signers(claims), "charts": charts.charts(claims, last_step)}
