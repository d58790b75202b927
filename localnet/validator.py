"""Runs `solana-test-validator` with our programs and a ledger that is thrown away."""

import asyncio
import os
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from localnet.errors import LocalnetError
from localnet.ports import HOST, claim_pair

EXECUTABLE = "solana-test-validator"
START_SECONDS = 120.0
STOP_SECONDS = 10.0
# By default the validator forgets transactions within minutes, and with them a run's history.
_LEDGER_SHREDS = 1_000_000
_FIX = "fix that, or use --backend embedded"


@asynccontextmanager
async def launch(
    executable: str, port: int, programs: Mapping[str, Path]
) -> AsyncIterator[asyncio.Task[None]]:
    """Start a validator and wait until it is healthy. Yields a task that fails if the validator exits."""
    with tempfile.TemporaryDirectory(prefix="localnet-") as folder:
        output = Path(folder, "output")
        process = _spawn([executable, *_arguments(Path(folder, "ledger"), port, programs)], output)
        watcher = asyncio.create_task(_watch(process, output))
        try:
            await _until_healthy(f"http://{HOST}:{port}", watcher)
            yield watcher
        finally:
            watcher.cancel()
            await _stop(process)
            await asyncio.gather(watcher, return_exceptions=True)


def _arguments(ledger: Path, port: int, programs: Mapping[str, Path]) -> list[str]:
    # These two default to fixed ports, which a second validator would find taken.
    with claim_pair(0) as spare:
        faucet, gossip = (each.getsockname()[1] for each in spare)
    options = {
        "--ledger": ledger,
        "--bind-address": HOST,
        "--rpc-port": port,
        "--faucet-port": faucet,
        "--gossip-port": gossip,
        "--limit-ledger-size": _LEDGER_SHREDS,
    }
    arguments = ["--quiet", *(str(word) for option in options.items() for word in option)]
    for address, path in programs.items():
        arguments += ["--bpf-program", address, str(path)]
    return arguments


def _spawn(command: list[str], output: Path) -> subprocess.Popen[bytes]:
    """Not a coroutine: cancelled half way, that would leave an orphan process."""
    with output.open("wb") as sink:
        try:
            # Its own session, so that Ctrl-C reaches us alone and we can stop all that it starts.
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, start_new_session=True
            )
        except OSError as error:
            raise LocalnetError(f"cannot run {command[0]}: {error.strerror}; {_FIX}") from error


async def _watch(process: subprocess.Popen[bytes], output: Path) -> None:
    code = await asyncio.to_thread(process.wait)
    with output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - 300))
        last_output = " ".join(file.read().decode(errors="replace").split()) or "no output"
    raise LocalnetError(f"{EXECUTABLE} exited with code {code} ({last_output}); {_FIX}")


async def _until_healthy(url: str, watcher: asyncio.Task[None]) -> None:
    try:
        async with asyncio.timeout(START_SECONDS), aiohttp.ClientSession() as session:
            while not await _is_ready(session, url):
                await asyncio.wait([watcher], timeout=0.1)
                if watcher.done():
                    watcher.result()
    except TimeoutError:
        raise LocalnetError(f"{EXECUTABLE} was not ready after {START_SECONDS:g} s; {_FIX}") from None


async def _is_ready(session: aiohttp.ClientSession, url: str) -> bool:
    async def ask(method: str) -> object:
        async with session.post(url, json={"jsonrpc": "2.0", "id": 1, "method": method}) as response:
            reply = await response.json()
        return reply.get("result") if isinstance(reply, dict) else None

    try:
        # Programs in the genesis block can be called only once a later slot is final.
        return await ask("getHealth") == "ok" and bool(await ask("getSlot"))
    except (aiohttp.ClientError, ValueError):
        return False


async def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        _signal_group(process, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(process.wait, STOP_SECONDS)
    finally:
        _signal_group(process, signal.SIGKILL)
        await asyncio.to_thread(process.wait)


def _signal_group(process: subprocess.Popen[bytes], number: signal.Signals) -> None:
    # macOS denies permission where Linux says that the group is gone.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
