"""Asking an RPC gently: only for what someone looks at, once for all who look, and less often on failure."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

from chain_client.chain.errors import RpcUnavailable
from chain_client.concurrency import Tasks
from chain_client.errors import UserError

T = TypeVar("T")

FIRST_BACKOFF = 1.0
# How long a viewer waits for a reading, with an older one to fall back on and without.
_PATIENCE, _FIRST_PATIENCE = 1.0, 20.0
# A slow reading is followed by a rest this many times as long.
_REST = 4


class Pacer:
    """Spaces out requests, in the order of asking. After a failure they all wait, for longer each time."""

    def __init__(self, per_second: float, longest_backoff: float) -> None:
        self._gap, self._longest = 1 / per_second, longest_backoff
        self._queue = asyncio.Lock()
        self._next = self._backoff = self._failed_at = 0.0

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with self._queue:
            while (wait := self._next - time.monotonic()) > 0:  # noqa: ASYNC110 - a failure moves it
                await asyncio.sleep(wait)
            began = time.monotonic()
            self._next = began + self._gap
        try:
            yield
        except RpcUnavailable:
            if began >= self._failed_at:  # requests that fail together count once
                self._failed_at = time.monotonic()
                self._backoff = min(max(2 * self._backoff, FIRST_BACKOFF), self._longest)
                self._next = max(self._next, self._failed_at + self._backoff)
            raise
        self._backoff /= 2


class Feed(Generic[T]):
    """The latest result of `read`, which is repeated when someone looks and it is `lifetime` seconds old.

    Through a failure the last result stands, and `trouble` says what is wrong.
    """

    def __init__(self, tasks: Tasks, read: Callable[[], Awaitable[T]], lifetime: float) -> None:
        self._tasks, self._read, self._lifetime = tasks, read, lifetime
        self._reading: asyncio.Task[None] | None = None
        self._latest: list[T] = []  # empty at first, since None can be a result
        self._due = 0.0
        self.trouble: str | None = None

    async def look(self) -> T:
        """Raises `RpcUnavailable` if there has been no result yet."""
        if self._reading is None and time.monotonic() >= self._due:
            self._reading = self._tasks.start(self._refresh())
        if self._reading and not self.trouble:
            await asyncio.wait([self._reading], timeout=_PATIENCE if self._latest else _FIRST_PATIENCE)
        if not self._latest:
            raise RpcUnavailable(self.trouble or "the RPC has not answered yet")
        return self._latest[0]

    async def _refresh(self) -> None:
        began, working = time.monotonic(), time.process_time()
        try:
            self._latest, self.trouble = [await self._read()], None
            worked = min(time.process_time() - working, time.monotonic() - began)
            self._due = time.monotonic() + max(self._lifetime, _REST * worked)
        except UserError as error:
            self.trouble, self._due = str(error), time.monotonic() + self._lifetime
        finally:
            self._reading = None
