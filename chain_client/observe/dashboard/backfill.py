"""Fetching an address's transactions into its trail: newest first, and only while someone looks."""

import asyncio
import time
from collections.abc import Callable

from solders.signature import Signature

from chain_client.chain.errors import RpcRejected, RpcUnavailable
from chain_client.chain.rpc.history import Landed, Listed, read_transaction, signature_page
from chain_client.concurrency import background
from chain_client.errors import UserError
from chain_client.observe.dashboard.cluster import Cluster
from chain_client.observe.dashboard.tx_index import TxIndex

NEWEST_PAGE, OLDER_PAGE = 100, 1000
LINGER_SECONDS = 90.0  # a browser runs a hidden tab's timers once a minute
_BATCH = 16
_ASK_AGAIN_SECONDS = 600.0


class Backfill:
    """`record` is given each transaction that succeeded, and must note it in the trail."""

    def __init__(self, cluster: Cluster, trail: TxIndex, record: Callable[[Signature, Landed], None]) -> None:
        self._cluster, self._trail, self._record = cluster, trail, record
        self._worker: asyncio.Task[None] | None = None
        self._wanted_until = self._newest_due = 0.0
        # The edges that the RPC remembers nothing before, and when to ask it again.
        self._dead_ends: dict[Signature, float] = {}
        self.trouble: str | None = None

    def want(self) -> None:
        self._wanted_until = time.monotonic() + LINGER_SECONDS
        if self._worker is None or self._worker.done():
            self._newest_due = 0.0
            self._worker = self._cluster.tasks.start(self._work())

    def rest(self) -> None:
        self._wanted_until = 0.0

    def status(self) -> str:
        """`partial` means that the RPC lacks the rest."""
        coverage, edges = self._trail.coverage(), self._trail.edges()
        if not self._newest_due or coverage.unread > coverage.missed or set(edges) - self._dead_ends.keys():
            return "loading"
        return "partial" if edges or coverage.unread else "complete"

    async def _work(self) -> None:
        while time.monotonic() < self._wanted_until:
            try:
                busy, self.trouble = await self._advance(), None
            except UserError as error:
                busy, self.trouble = False, str(error)
            if not busy:
                await asyncio.sleep(self._cluster.pace.run_seconds)

    async def _advance(self) -> bool:
        """Returns whether there was anything to do."""
        if time.monotonic() >= self._newest_due:
            await self._list_newest()
        if unread := self._trail.unread(_BATCH):
            async with background() as tasks:
                await asyncio.wait([tasks.start(self._read(signature)) for signature in unread])
        now = time.monotonic()
        if edges := [edge for edge in self._trail.edges() if now >= self._dead_ends.get(edge, 0)]:
            await self._list_before(edges[0])
        return bool(unread or edges)

    async def _list_newest(self) -> None:
        if page := await self._page(NEWEST_PAGE):
            if not any(self._trail.knows(entry.signature) for entry in page):
                await self._cluster.confirm()
            self._trail.extend(page, None)
        self._newest_due = time.monotonic() + self._cluster.pace.run_seconds

    async def _list_before(self, edge: Signature) -> None:
        try:
            page = await self._page(OLDER_PAGE, edge)
        except RpcRejected:  # as a node may answer once it has forgotten the edge itself
            page = []
        if page:
            self._trail.extend(page, edge)
        else:
            self._dead_ends[edge] = time.monotonic() + _ASK_AGAIN_SECONDS

    async def _page(self, size: int, before: Signature | None = None) -> list[Listed]:
        async with self._cluster.history_pacer.turn():
            return await signature_page(self._cluster.connection, self._trail.address, size, before)

    async def _read(self, signature: Signature) -> None:
        try:
            async with self._cluster.history_pacer.turn():
                landed = await read_transaction(self._cluster.connection, signature)
        except RpcUnavailable:
            # The fault may be this transaction's, which must not hold up the others.
            self._trail.postpone(signature)
            raise
        if landed and landed.signature == signature:
            self._record(signature, landed)
        else:
            self._trail.postpone(signature)
