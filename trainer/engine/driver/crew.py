"""A pool of workers in a layout. They form their groups again when it changes or a command breaks them."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from trainer.engine.driver.pool import WorkerPool
from trainer.engine.errors import OutOfMemory
from trainer.engine.messages import Message
from trainer.errors import TrainerError
from trainer.layout import Layout


class Crew:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.pool = WorkerPool()
        self._arranged = False
        self._arrangements = 0

    def rearrange(self, layout: Layout) -> None:
        """From the next command on."""
        self.layout, self._arranged = layout, False

    async def arrange(self) -> None:
        if self._arranged and not self.pool.interrupted:
            return
        self._arrangements += 1
        shared = {"layout": asdict(self.layout), "store": self.pool.store, "attempt": self._arrangements}
        try:
            await self.pool.call_each(
                [Message("arrange", shared | {"rank": r}) for r in range(self.layout.workers)]
            )
        except TrainerError as error:
            raise await self.pool.fail(str(error)) from None
        self._arranged, self.pool.interrupted = True, False

    async def call(self, kind: str, blobs: Sequence[bytes] = (), **fields: Any) -> list[Message]:
        await self.arrange()
        return await self.pool.call(kind, blobs, **fields)

    async def change(self, kind: str, blobs: Sequence[bytes] = (), **fields: Any) -> list[Message]:
        """A command that changes the state tensor by tensor, and so cannot be tried again."""
        try:
            return await self.call(kind, blobs, **fields)
        except OutOfMemory as error:
            raise await self.pool.fail(str(error)) from None

    async def call_data_ranks(self, commands: Sequence[Message], stop: asyncio.Event) -> list[Message] | None:
        """A command for each data rank, and every worker's reply. None if stopped. Call `arrange` first."""

        async def relay() -> None:
            await stop.wait()
            self.pool.signal("cancel")

        relaying = asyncio.create_task(relay())
        try:
            replies = await self.pool.call_each([one for one in commands for _ in range(self.layout.tensor)])
        finally:
            relaying.cancel()
        return None if replies[0].kind == "cancelled" else replies

    def share(self, samples: int) -> int:
        """The busiest worker's samples."""
        return math.ceil(samples / self.layout.data_ranks)
