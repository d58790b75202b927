"""Starts a local network, on either back end."""

import asyncio
import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from solders.pubkey import Pubkey

from localnet import program_path, validator
from localnet.catalog import PROGRAM_IDS
from localnet.embedded.bank import Bank
from localnet.embedded.timeline import Timeline
from localnet.errors import LocalnetError
from localnet.ports import HOST, claim_pair
from localnet.rpc.server import listen

_SLOWEST, _FASTEST = 0.001, 10_000

__all__ = ["serve"]


@dataclass(frozen=True)
class LocalNetwork:
    rpc_url: str
    ws_url: str
    backend: str
    _task: asyncio.Task[None] = field(repr=False)

    async def wait(self) -> None:
        """Wait for as long as the network runs. Raises LocalnetError if the validator exits."""
        await asyncio.shield(self._task)


@asynccontextmanager
async def serve(port: int = 8899, speed: float = 1.0, backend: str = "auto") -> AsyncIterator[LocalNetwork]:
    """Serve a fresh network on loopback, with its WebSocket on `port` + 1. Port 0 takes any free pair."""
    executable = _choose_validator(backend, speed)
    programs = {address: program_path(name) for name, address in PROGRAM_IDS.items()}
    async with AsyncExitStack() as stack:
        sockets = stack.enter_context(claim_pair(port))
        port = sockets[0].getsockname()[1]
        if executable is None:
            bank = Bank({Pubkey.from_string(key): path for key, path in programs.items()}, Timeline(speed))
            await stack.enter_async_context(listen(bank, sockets))
            task = asyncio.create_task(_open_slots(bank))
            stack.callback(task.cancel)
        else:
            for each in sockets:
                each.close()
            task = await stack.enter_async_context(validator.launch(executable, port, programs))
        backend = "embedded" if executable is None else "validator"
        yield LocalNetwork(f"http://{HOST}:{port}", f"ws://{HOST}:{port + 1}", backend, task)


def _choose_validator(backend: str, speed: float) -> str | None:
    """The validator to run, or None for the embedded network."""
    if backend not in ("auto", "embedded", "validator"):
        raise LocalnetError(f"there is no back end {backend!r}; choose auto, embedded or validator")
    if not _SLOWEST <= speed <= _FASTEST:
        raise LocalnetError(
            f"a speed of {speed:g} is out of range; give --speed from {_SLOWEST} to {_FASTEST}"
        )
    if backend == "validator" and speed != 1:
        raise LocalnetError("a validator runs only in real time; drop --speed, or use --backend embedded")
    if backend == "embedded" or speed != 1:
        return None
    executable = shutil.which(validator.EXECUTABLE)
    if executable is None and backend == "validator":
        raise LocalnetError(
            f"{validator.EXECUTABLE} is not on the PATH; install Solana's tools, or use --backend embedded"
        )
    return executable


async def _open_slots(bank: Bank) -> None:
    while True:
        await asyncio.sleep(bank.timeline.seconds_to_next_slot())
        if bank.timeline.seconds_to_next_slot() <= 0:
            bank.open_slot()
