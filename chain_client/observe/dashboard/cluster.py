"""The cluster behind the RPC: which one it is, its time, and how often it may be asked."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from solders.hash import Hash

from chain_client.chain.clock import Estimate, Sample, read_timestamp
from chain_client.chain.errors import RpcUnavailable
from chain_client.chain.rpc.connection import LOCAL_NETWORK, Connection
from chain_client.concurrency import Tasks
from chain_client.observe.dashboard.polling import Feed, Pacer
from chain_client.observe.dashboard.store import Store

T = TypeVar("T")


@dataclass(frozen=True)
class Pace:
    run_seconds: float  # between readings of a run, and of its newest signatures
    survey_seconds: float  # between readings of everything else
    readings_per_second: float
    history_per_second: float
    longest_backoff: float


LOCAL = Pace(0.5, 1.0, readings_per_second=50, history_per_second=200, longest_backoff=2)
# Solana's public endpoints allow four requests of one kind a second, and ten in all.
REMOTE = Pace(4.0, 30.0, readings_per_second=2, history_per_second=3, longest_backoff=60)


class Cluster:
    def __init__(
        self,
        connection: Connection,
        store: Store,
        tasks: Tasks,
        genesis: Hash,
        name: str,
        history_rate: float | None,
    ) -> None:
        self.connection, self.store, self.tasks = connection, store, tasks
        self.genesis, self.name = genesis, name
        self.pace = pace = LOCAL if name == LOCAL_NETWORK else REMOTE
        self.history_pacer = Pacer(history_rate or pace.history_per_second, pace.longest_backoff)
        self._pacer = Pacer(pace.readings_per_second, pace.longest_backoff)
        self._estimate = Estimate(lag=2.0)
        self._clock = self.feed(self._read_clock, pace.survey_seconds)

    def feed(self, read: Callable[[], Awaitable[T]], lifetime: float) -> Feed[T]:
        async def paced() -> T:
            async with self._pacer.turn():
                return await read()

        return Feed(self.tasks, paced, lifetime)

    async def confirm(self) -> None:
        """Before storing what is not tied to anything stored: another network may have taken the address."""
        if await self.connection.genesis_hash() != self.genesis:
            raise RpcUnavailable(f"the RPC at {self.connection.endpoint} now serves another network")

    async def document(self) -> dict[str, Any]:
        await self._clock.look()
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
