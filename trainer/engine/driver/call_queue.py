"""Runs an engine's calls one at a time, in order. Idle-time calls run only when there are no others."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")


class CallQueue:
    """A call keeps running when its caller is cancelled, so workers are never left in mid-command."""

    def __init__(self) -> None:
        self.stop = asyncio.Event()  # set once the running call's result is no longer wanted
        self._lock = asyncio.Lock()
        self._calls: set[asyncio.Task[Any]] = set()
        self._preempt = asyncio.Event()  # the `stop` of the latest idle-time call

    async def run(self, work: Callable[[], Awaitable[T]], *, when_idle: bool = False) -> T:
        stop = asyncio.Event()
        if when_idle:
            while self._calls:
                await asyncio.wait(self._calls)
            self._preempt = stop
        else:
            self._preempt.set()

        async def run_in_order() -> T:
            async with self._lock:
                self.stop = stop
                return await work()

        call = asyncio.create_task(run_in_order())
        self._calls.add(call)
        call.add_done_callback(self._forget)
        try:
            return await asyncio.shield(call)
        finally:
            stop.set()

    async def join(self) -> None:
        await asyncio.gather(*self._calls, return_exceptions=True)

    def _forget(self, call: asyncio.Task[Any]) -> None:
        self._calls.discard(call)
        if not call.cancelled():
            call.exception()  # or asyncio would log it, if the caller has been cancelled
