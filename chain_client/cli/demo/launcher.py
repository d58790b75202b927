"""The demo's network, run, dashboard and client processes."""

import asyncio
import ctypes
import json
import os
import signal
import sys
import webbrowser
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, TimeElapsedColumn

from chain_client.chain.funds import LAMPORTS_PER_SOL
from chain_client.chain.programs.coordinator.history import witnesses
from chain_client.chain.programs.coordinator.run import Run
from chain_client.chain.programs.run_admin import create_run
from chain_client.chain.rpc.connection import Connection
from chain_client.chain.rpc.endpoint import Endpoint
from chain_client.chain.tx.sender import Sender, airdrop
from chain_client.chain.wallet import create_wallet
from chain_client.cli.common.output import note, progress_bar, warn
from chain_client.cli.demo.assets import ABOUT, RUN_FILE, SPEED
from chain_client.concurrency import background
from chain_client.errors import UserError
from chain_client.observe.dashboard.server import serve
from chain_client.runfile.reader import read_run_file
from localnet import network

RUN_ID = "demo"
_POINTS_PER_EPOCH = 1000
_PROGRESS_LINES = 10
_STOP_SECONDS = 5
# A client reports its balance every 30 s, once it has loaded PyTorch and started its worker.
_STARTING_SECONDS, _SILENT_SECONDS = 600, 90
_PR_SET_PDEATHSIG = 1
# Nothing else is passed on, so that the settings for a real run cannot reach the demo's clients.
_INHERITED = ("PATH", "HOME", "TMPDIR", "LANG", "LC_", "PYTHON", "XDG_", "LD_", "DYLD_", "VIRTUAL_ENV")


@dataclass
class DemoClient:
    name: str
    wallet: str
    weights_hash: str = ""
    checkpoint: Path = Path()
    witnesses: int = 0


@dataclass
class DemoResult:
    clients: list[DemoClient] = field(default_factory=list)
    losses: defaultdict[int, list[float]] = field(default_factory=lambda: defaultdict(list))  # by step
    epochs: int = 0


@asynccontextmanager
async def local_network() -> AsyncIterator[Connection]:
    async with (
        network.serve(0, SPEED, "embedded") as served,
        Connection(Endpoint.parse(served.rpc_url)) as connection,
    ):
        note(f"A local Solana network is serving at {served.rpc_url}, {SPEED} times faster than real time.")
        yield connection


@asynccontextmanager
async def serve_dashboard(run: Run, folder: Path) -> AsyncIterator[None]:
    """Serves during the block, and then until a signal, which counts as a normal exit."""
    async with serve(run.connection, folder / "dashboard.sqlite3") as url:
        page = f"{url}/run?id={run.run_id}"
        note(f"The dashboard is at {page}")
        if _has_desktop():
            # With some browsers the call lasts until the window is closed.
            Thread(target=webbrowser.open, args=[page], daemon=True).start()
        yield
        note(f"The dashboard is still at {page} until you press Ctrl-C.")
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()


async def run_clients(run: Run, folder: Path, clients: int, steps: int) -> DemoResult:
    result, connection, rpc = DemoResult(), run.connection, run.connection.endpoint.http_url
    note(f"Run {RUN_ID!r} is on chain. Starting {clients} x `chain-client train`.")
    for number in range(1, clients + 1):
        (folder / f"client-{number}").mkdir()
        wallet = create_wallet(folder / f"client-{number}" / "wallet.json").pubkey()
        await airdrop(connection, wallet, LAMPORTS_PER_SOL)
        result.clients.append(DemoClient(f"client-{number}", str(wallet)))

    with _progress(steps, clients) as show:

        def on_event(client: DemoClient, event: dict[str, Any]) -> None:
            if event["event"] == "Trained":
                result.losses[event["step"]].append(event["loss"])
            elif event["event"] == "Finished":
                client.weights_hash, client.checkpoint = event["weights_hash"], folder / event["folder"]
            show(client.name, event)

        async with background() as tasks:
            await asyncio.wait([tasks.start(_train(c, folder, rpc, on_event)) for c in result.clients])

    by_wallet = {client.wallet: client for client in result.clients}
    async for witness in witnesses(run):
        by_wallet[str(witness.signer)].witnesses += 1
    result.epochs = (await run.read()).state.coordinator.progress.epoch
    return result


async def open_run(connection: Connection, folder: Path) -> Run:
    owner, file = create_wallet(folder / "owner.json"), read_run_file(folder / RUN_FILE)
    await airdrop(connection, owner.pubkey(), 2 * LAMPORTS_PER_SOL)
    sender = Sender(connection, owner)
    created = await create_run(sender, RUN_ID, file.config, file.model, open_to_all=True, start=True)
    run = created.run
    await sender.send([run.update(metadata=ABOUT), run.set_future_epoch_rates(_POINTS_PER_EPOCH, None)])
    return run


@contextmanager
def _progress(steps: int, clients: int) -> Iterator[Callable[[str, dict[str, Any]], None]]:
    """A bar on a terminal, and a line now and then elsewhere."""
    bar = progress_bar("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    task = bar.add_task("Clients are loading PyTorch", total=steps)
    joined, reached, every = 0, 0, max(steps // _PROGRESS_LINES, 1)

    def show(client: str, event: dict[str, Any]) -> None:
        nonlocal joined, reached
        if event["event"] == "Trouble":
            warn(f"{client}: {event['message']}")
        elif event["event"] == "Joined" and joined < clients:
            joined += 1
            note(f"{client} has joined.")
        elif event["event"] == "Trained" and (step := event["step"]) > reached:
            bar.update(task, completed=step, description=f"Training, loss {event['loss']:.3f}")
            if bar.disable and (reached == 0 or step // every > reached // every):
                note(f"step {step}/{steps}: loss {event['loss']:.3f}")
            reached = step

    with bar:
        yield show


async def _train(
    client: DemoClient, folder: Path, rpc: str, on_event: Callable[[DemoClient, dict[str, Any]], None]
) -> None:
    environment = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
    environment |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}  # the model is too small for more threads
    arguments = f"train --rpc {rpc} --run-id {RUN_ID} -w {client.name}/wallet.json --device cpu"
    arguments += f" --checkpoint-dir {client.name} --logs json --write-log {client.name}/log.jsonl"
    errors = folder / client.name / "errors.txt"
    with errors.open("wb") as stderr:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "chain_client", *arguments.split()),
            cwd=folder,
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=stderr,
            preexec_fn=_die_with_parent(),
        )
    try:
        assert process.stdout
        timeout = _STARTING_SECONDS
        while line := await _next_line(client, process.stdout, timeout):
            on_event(client, event := json.loads(line))
            if event["event"] == "BalanceRead":
                timeout = _SILENT_SECONDS
        if await process.wait() != 0:
            reason = errors.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("error: ")
            raise UserError(
                f"{client.name} stopped with status {process.returncode}: {reason or 'it was killed'}"
            )
    finally:
        await _stop(process)


async def _next_line(client: DemoClient, output: asyncio.StreamReader, seconds: int) -> bytes:
    """The run needs every client, so the others would wait forever for one that hangs."""
    for _ in range(seconds):  # one at a time, so that a stop by Ctrl-Z counts as one
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                return await output.readline()
    raise UserError(
        f"{client.name} has said nothing for {seconds} s; run the demo again, with --out DIR to keep its log"
    )


def _die_with_parent() -> Callable[[], object] | None:
    """On Linux, has the kernel stop a child even if we are killed and cannot."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGTERM))


async def _stop(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.terminate()
        try:
            await asyncio.wait_for(process.communicate(), _STOP_SECONDS)
        except TimeoutError:
            process.kill()
            await process.wait()


def _has_desktop() -> bool:
    """A script wants no window, and without a display a text browser would take over the terminal."""
    display = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return sys.stderr.isatty() and bool(display)
