"""The order of an engine's calls: one at a time as they were made, and idle work only when there are none."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")
Stoppable = Callable[[asyncio.Event], Awaitable[T]]  # it returns early once the event is set


class CallQueue:
    """Work whose caller is cancelled still runs to its end, so workers are never left in mid-command."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._calls: set[asyncio.Task[Any]] = set()
        self._stops: set[asyncio.Event] = set()
        self._give_way = asyncio.Event()  # of the latest idle work

    async def take(self, work: Callable[[], Awaitable[T]]) -> T:
        self._give_way.set()
        return await self._queue(work)

    async def take_stoppable(self, work: Stoppable[T]) -> T:
        """`stop` stops it, and so does its caller's leaving."""
        stop = asyncio.Event()
        self._stops.add(stop)
        try:
            return await self.take(lambda: work(stop))
        finally:
            stop.set()
            self._stops.discard(stop)

    async def take_when_idle(self, work: Stoppable[T]) -> T:
        """Wait until nothing else is running or waiting. Whatever is then not idle work stops it."""
        while self._calls:
            await asyncio.wait(self._calls)
        stop = self._give_way = asyncio.Event()
        try:
            return await self._queue(lambda: work(stop))
        finally:
            stop.set()

    def stop(self) -> None:
        for stop in self._stops:
            stop.set()

    async def finish(self) -> None:
        await asyncio.gather(*self._calls, return_exceptions=True)

    async def _queue(self, work: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            async with self._turn:
                return await work()

        def forget(call: asyncio.Task[T]) -> None:
            self._calls.discard(call)
            if not call.cancelled():
                call.exception()  # its caller may have left

        call = asyncio.create_task(run())
        self._calls.add(call)
        call.add_done_callback(forget)
        return await asyncio.shield(call)
