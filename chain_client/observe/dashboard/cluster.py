"""Reads the cluster behind the RPC: on demand, shared by all viewers, rate limited, and with backoff."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from solders.hash import Hash

from chain_client.chain.clock import ClockEstimate, Sample, read_timestamp
from chain_client.chain.errors import RpcUnavailable
from chain_client.chain.rpc.connection import LOCAL_NETWORK, Connection
from chain_client.concurrency import Tasks
from chain_client.errors import UserError
from chain_client.observe.dashboard.database import HistoryDatabase

T = TypeVar("T")

_FIRST_BACKOFF = 1.0
# How long a viewer waits for a read, with and without an older result to fall back on.
_STALE_WAIT_SECONDS, _FIRST_WAIT_SECONDS = 1.0, 20.0
# After a CPU-heavy read, the next waits this many times as long.
_IDLE_FACTOR = 4


@dataclass(frozen=True)
class PollingRates:
    run_seconds: float  # between reads of a run, and of its newest signatures
    list_seconds: float  # between reads of everything else
    reads_per_second: float
    history_per_second: float
    max_backoff: float


LOCAL = PollingRates(0.5, 1.0, reads_per_second=50, history_per_second=200, max_backoff=2)
# Solana's public endpoints allow four requests of one kind a second, and ten in all.
REMOTE = PollingRates(4.0, 30.0, reads_per_second=2, history_per_second=3, max_backoff=60)


class RateLimiter:
    """Spaces out requests, first come first served. A failure delays them all, with exponential backoff."""

    def __init__(self, per_second: float, max_backoff: float) -> None:
        self._interval, self._max_backoff = 1 / per_second, max_backoff
        self._queue = asyncio.Lock()
        self._next = self._backoff = self._failed_at = 0.0

    @asynccontextmanager
    async def request(self) -> AsyncIterator[None]:
        async with self._queue:
            while (wait := self._next - time.monotonic()) > 0:  # noqa: ASYNC110 - a failure extends it
                await asyncio.sleep(wait)
            began = time.monotonic()
            self._next = began + self._interval
        try:
            yield
        except RpcUnavailable:
            if began >= self._failed_at:  # requests that fail together count once
                self._failed_at = time.monotonic()
                self._backoff = min(max(2 * self._backoff, _FIRST_BACKOFF), self._max_backoff)
                self._next = max(self._next, self._failed_at + self._backoff)
            raise
        self._backoff /= 2  # not reset, since a rate-limiting RPC lets some requests through


class CachedRead(Generic[T]):
    """Caches the result of `read`, and refreshes it on demand once it is `max_age` seconds old.

    If a refresh fails, the last result is kept and `error` says why.
    """

    def __init__(self, tasks: Tasks, read: Callable[[], Awaitable[T]], max_age: float) -> None:
        self._tasks, self._read, self._max_age = tasks, read, max_age
        self._refreshing: asyncio.Task[None] | None = None
        self._latest: list[T] = []  # empty at first, since None can be a result
        self._due = 0.0
        self.error: str | None = None

    async def get(self) -> T:
        """Raises `RpcUnavailable` if there has been no result yet."""
        if self._refreshing is None and time.monotonic() >= self._due:
            self._refreshing = self._tasks.start(self._refresh())
        if self._refreshing and not self.error:
            timeout = _STALE_WAIT_SECONDS if self._latest else _FIRST_WAIT_SECONDS
            await asyncio.wait([self._refreshing], timeout=timeout)
        if not self._latest:
            raise RpcUnavailable(self.error or "the RPC has not answered yet")
        return self._latest[0]

    async def _refresh(self) -> None:
        began, cpu_before = time.monotonic(), time.process_time()
        try:
            self._latest, self.error = [await self._read()], None
            cpu_seconds = min(time.process_time() - cpu_before, time.monotonic() - began)
            self._due = time.monotonic() + max(self._max_age, _IDLE_FACTOR * cpu_seconds)
        except UserError as error:
            self.error, self._due = str(error), time.monotonic() + self._max_age
        finally:
            self._refreshing = None


class ClusterReader:
    def __init__(
        self,
        connection: Connection,
        database: HistoryDatabase,
        tasks: Tasks,
        genesis: Hash,
        name: str,
        history_rate: float | None,
    ) -> None:
        self.connection, self.database, self.tasks = connection, database, tasks
        self.genesis, self.name = genesis, name
        self.rates = rates = LOCAL if name == LOCAL_NETWORK else REMOTE
        self.history_limiter = RateLimiter(history_rate or rates.history_per_second, rates.max_backoff)
        self._limiter = RateLimiter(rates.reads_per_second, rates.max_backoff)
        self._estimate = ClockEstimate(lag=2.0)
        self._clock = self.cached(self._read_clock, rates.list_seconds)

    def cached(self, read: Callable[[], Awaitable[T]], max_age: float) -> CachedRead[T]:
        async def limited() -> T:
            async with self._limiter.request():
                return await read()

        return CachedRead(self.tasks, limited, max_age)

    async def check_genesis(self) -> None:
        """Call before storing data with no link to what is stored: the URL may now serve another network."""
        if await self.connection.genesis_hash() != self.genesis:
            raise RpcUnavailable(f"the RPC at {self.connection.endpoint} now serves another network")

    async def document(self) -> dict[str, Any]:
        await self._clock.get()
        return {
            "name": self.name,
            "genesis_hash": str(self.genesis),
            "rpc": str(self.connection.endpoint),
            "time": round(self._estimate.at(time.monotonic()), 1),
        }

    async def _read_clock(self) -> None:
        asked = time.monotonic()
        timestamp = await read_timestamp(self.connection)
        self._estimate.add(Sample(asked, time.monotonic(), timestamp))
