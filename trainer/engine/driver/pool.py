"""The engine's workers as one unit: a command goes to all of them, and one's death ends them all."""

import asyncio
import math
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from trainer.engine import messages
from trainer.engine.driver.process import WorkerProcess, worker_environment
from trainer.engine.driver.rendezvous import Streams, invite, join_cluster, listen
from trainer.engine.errors import EngineCrashed, OutOfMemory
from trainer.engine.messages import Message
from trainer.errors import TrainerError

_STREAM_BUFFER_BYTES = 1 << 22
_INTERRUPT_SECONDS = 600  # a CPU worker notices only when its micro batch ends
_CAUSE_SECONDS = 0.25
_TICK_SECONDS = 0.5
_DISK_BOUND = ("inspect", "load", "save")  # their time has nothing to do with a round's


class WorkerPool:
    def __init__(self) -> None:
        self.store: tuple[str, int] | None = None  # where the workers meet
        self.interrupted = False  # their process groups are broken, and must be formed again
        self.patience = math.inf  # seconds to wait for a reply
        self._processes: list[WorkerProcess] = []
        self._writers: list[asyncio.StreamWriter] = []
        self._outboxes: list[asyncio.Queue[Message]] = []
        self._carriers: list[asyncio.Task[None]] = []
        self._replies: asyncio.Queue[tuple[int, Message]] = asyncio.Queue()
        self._ending: asyncio.Task[str] | None = None

    async def start(self, per_machine: int, machines: int, threads: int | None) -> None:
        cluster = join_cluster() if machines > 1 else None
        if machines > 1 and (cluster is None or not cluster.leads or cluster.machines != machines):
            raise TrainerError(
                f"this layout spans {machines} machines: start it with torchrun --nnodes {machines}"
            )
        host = cluster.host if cluster else "127.0.0.1"
        environment = worker_environment(per_machine, threads, leader=host)
        for rank in range(per_machine):
            ours, theirs = socket.socketpair()
            sockets = [theirs]
            if rank == 0 and per_machine * machines > 1:
                sockets.append(listen(host))  # left to itself, torch would listen on every interface
                self.store = host, sockets[-1].getsockname()[1]
            self._processes.append(WorkerProcess(sockets, environment))
            self._attach(await asyncio.open_connection(sock=ours, limit=_STREAM_BUFFER_BYTES))
        if cluster:
            for streams in await invite(cluster, per_machine, threads):
                self._attach(streams)
            if self._ending is not None:  # a worker here died while the others were on their way
                for writer in self._writers:
                    writer.close()
                raise EngineCrashed(await self._ending)

    async def close(self) -> None:
        await asyncio.shield(self._end("the training engine is closed"))

    def signal(self, kind: str) -> None:
        """Reach the workers in mid-command."""
        for outbox in self._outboxes:
            outbox.put_nowait(Message(kind))

    async def call(self, kind: str, blobs: Sequence[bytes] = (), **fields: Any) -> list[Message]:
        return await self.call_each([Message(kind, fields, blobs)] * len(self._writers))

    async def call_each(self, commands: Sequence[Message]) -> list[Message]:
        """Give each worker its command, and return their replies in rank order. One call at a time."""
        if self._ending is None:
            for outbox, command in zip(self._outboxes, commands, strict=True):
                outbox.put_nowait(command)
        replies: dict[int, Message] = {}
        setback: TrainerError | None = None
        patience = math.inf if commands[0].kind in _DISK_BOUND else self.patience
        while self._ending is None and len(replies) < len(commands):
            try:
                rank, reply = await self._next_reply(_INTERRUPT_SECONDS if setback else patience)
            except TimeoutError:
                self._end(
                    f"{setback}; the other workers then hung"
                    if setback
                    else f"the training workers hung for {patience:.0f} s: check the devices and their links"
                )
                break
            replies[rank] = reply
            if setback is None and reply.kind == "failed":
                await asyncio.sleep(_CAUSE_SECONDS)  # a neighbour's death, if that is the cause, says more
                self._end(f"training worker {rank} failed with {reply.fields['error']}")
            elif setback is None and reply.kind in ("refused", "out_of_memory"):
                # The others may be waiting for this worker in a collective. Their failures are now expected.
                setback = (TrainerError if reply.kind == "refused" else OutOfMemory)(reply.fields["error"])
                self.interrupted = True
                self.signal("interrupt")
        if self._ending is not None:
            raise EngineCrashed(await asyncio.shield(self._ending))
        if setback is not None:
            raise setback
        return [replies[rank] for rank in range(len(commands))]

    async def fail(self, reason: str) -> EngineCrashed:
        return EngineCrashed(await asyncio.shield(self._end(reason)))

    async def _next_reply(self, seconds: float) -> tuple[int, Message]:
        # Ticks are counted, not the clock, so however long this process is suspended costs only one.
        while seconds > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    return await self._replies.get()
            seconds -= _TICK_SECONDS
        raise TimeoutError

    def _attach(self, streams: Streams) -> None:
        reader, writer = streams
        outbox = asyncio.Queue[Message]()
        self._carriers.append(asyncio.create_task(self._listen(len(self._writers), reader)))
        self._carriers.append(asyncio.create_task(self._speak(outbox, writer)))
        self._writers.append(writer)
        self._outboxes.append(outbox)

    async def _speak(self, outbox: asyncio.Queue[Message], writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):  # the listener reports it
            while True:
                await messages.send(writer, await outbox.get())

    async def _listen(self, rank: int, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                self._replies.put_nowait((rank, await messages.receive(reader)))
        except (EOFError, OSError, ValueError):
            self._end(f"training worker {rank}", dead=rank)

    def _end(self, reason: str, dead: int | None = None) -> asyncio.Task[str]:
        """Stop everything, once. The first reason given is the one that every caller gets."""
        if self._ending is None:
            for rank, process in enumerate(self._processes):
                if rank != dead:
                    process.kill()
            self._ending = asyncio.create_task(self._reap(reason, dead))
            self._replies.put_nowait((-1, Message("ended")))
        return self._ending

    async def _reap(self, reason: str, dead: int | None) -> str:
        for writer in self._writers:
            writer.transport.abort()
        for carrier in self._carriers:
            carrier.cancel()
        await asyncio.gather(*self._carriers, return_exceptions=True)
        if dead is not None:
            await asyncio.sleep(_CAUSE_SECONDS)  # let it finish dying, so that its status is its own
        endings = await asyncio.to_thread(lambda: [process.stop() for process in self._processes])
        if dead is None:
            return reason
        return f"{reason} {endings[dead] if dead < len(endings) else 'was lost, on another machine'}"
