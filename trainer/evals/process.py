"""The client's side of the evaluation process, which keeps lm-eval and tokenizers off its event loop."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from typing import cast

from trainer.engine import messages
from trainer.engine.driver.process import ChildProcess
from trainer.engine.messages import Command, ErrorReply, Message, R
from trainer.errors import TrainerError
from trainer.evals.commands import PredictToken, ScoreSequences

_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # the GPUs' memory is planned for the training workers
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class EvalProcess:
    """Takes one command at a time. The process starts with the first, and again after a crash."""

    def __init__(self, run_model: Callable[[ScoreSequences | PredictToken], Awaitable[Message]]) -> None:
        self._run_model = run_model
        self._process: ChildProcess | None = None
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def call(self, command: Command[R]) -> R:
        reply = await self._exchange(command)
        while isinstance(reply, ScoreSequences | PredictToken):
            try:
                output = await self._run_model(reply)
            except TrainerError as error:
                output = ErrorReply(str(error))
            reply = await self._exchange(output)
        if isinstance(reply, ErrorReply):
            raise TrainerError(reply.error)
        return cast(R, reply)

    async def close(self) -> str:
        """Returns how the process ended."""
        process, streams, self._process, self._streams = self._process, self._streams, None, None
        if streams:
            streams[1].close()
        return await asyncio.to_thread(process.stop) if process else ""

    async def _exchange(self, message: Message) -> Message:
        try:
            if self._streams is None:
                ours, theirs = socket.socketpair()
                self._process = ChildProcess("trainer.evals.worker", [theirs], os.environ | _ENVIRONMENT)
                self._streams = await asyncio.open_connection(sock=ours)
            await messages.send(self._streams[1], messages.encode(message))
            return await messages.receive(self._streams[0])
        except (EOFError, OSError, ValueError) as error:
            ending = await self.close() or f"could not start ({error})"
            raise TrainerError(f"the evaluation process {ending}") from None
