"""The event loop's handle on the marker, which keeps downloads, lm-eval and tokenizers out of its process."""

import asyncio
import os
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from trainer.engine import messages
from trainer.engine.messages import Message
from trainer.errors import TrainerError

_TAIL_BYTES = 2048


class EvalProcess:
    """Takes one request at a time. The process starts with the first, and again after a crash."""

    def __init__(self, consult: Callable[[Message], Awaitable[Any]]) -> None:
        """`consult` answers what the marker asks of the model."""
        self._consult = consult
        self._running: tuple[asyncio.subprocess.Process, IO[bytes]] | None = None

    async def request(self, kind: str, **fields: Any) -> dict[str, Any]:
        message = await self._exchange(Message(kind, fields))
        while message.kind not in ("done", "failed"):
            try:
                reply = Message("done", {"answer": await self._consult(message)})
            except TrainerError as error:
                reply = Message("failed", {"error": str(error)})
            message = await self._exchange(reply)
        if message.kind == "failed":
            raise TrainerError(message.fields["error"])
        return message.fields

    async def close(self) -> str:
        """Returns the last line that it printed."""
        if self._running is None:
            return ""
        (process, output), self._running = self._running, None
        with output:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()
            output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return output.read().decode(errors="replace").strip().rpartition("\n")[2]

    async def _exchange(self, message: Message) -> Message:
        try:
            process, _ = self._running = self._running or await _start()
            assert process.stdin and process.stdout
            await messages.send(process.stdin, message)
            return await messages.receive(process.stdout)
        except (EOFError, OSError, ValueError) as error:
            cause = await self.close() or getattr(error, "strerror", None) or "perhaps for lack of memory"
            raise TrainerError(f"the process that prepares questions ended ({cause:.300})") from None


async def _start() -> tuple[asyncio.subprocess.Process, IO[bytes]]:
    settings = {
        "PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in sys.path),
        "CUDA_VISIBLE_DEVICES": "",  # the cards' memory is planned for the workers
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    output = tempfile.TemporaryFile()  # noqa: SIM115 - closed by Marker.close()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "trainer.evals.worker"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=output,
        env=os.environ | settings,
        start_new_session=True,  # Ctrl-C is the parent's to handle
    )
    return process, output
