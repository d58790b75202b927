"""The cluster behind the RPC: its identity, its clock, and the rate limits for reading it."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from solders.hash import Hash

from chain_client.chain.clock import ClockEstimate, Sample, read_timestamp
from chain_client.chain.errors import RpcUnavailable
from chain_client.chain.rpc.connection import LOCAL_NETWORK, Connection
from chain_client.concurrency import Tasks
from chain_client.observe.dashboard.database import HistoryDatabase
from chain_client.observe.dashboard.polling import CachedRead, RateLimiter

T = TypeVar("T")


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
