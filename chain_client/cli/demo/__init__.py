"""The `demo` command: a whole run on this machine, from an empty folder to generated text."""

import asyncio
import tempfile
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from chain_client.cli.common.options import Json
from chain_client.cli.common.signals import run_until_signal
from chain_client.errors import UserError


def demo(
    clients: Annotated[int, typer.Option(min=1, max=32, help="The number of clients.")] = 2,
    steps: Annotated[int, typer.Option(min=4, max=10_000, help="The number of steps.")] = 200,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the run file, logs and checkpoints here.")
    ] = None,
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Show the run in a browser too, until Ctrl-C.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train a tiny model on a local network, with a process for each client. Downloads nothing."""
    from chain_client.cli.demo import assets, launcher, results

    async def run_demo(folder: Path, text: assets.Text) -> None:
        async with launcher.local_network() as connection:
            run = await launcher.open_run(connection, folder)
            async with launcher.serve_dashboard(run, folder) if dashboard else nullcontext():
                outcome = await launcher.run_clients(run, folder, clients, steps)
                await asyncio.to_thread(results.show, outcome, text, kept=out is not None, as_json=as_json)

    with ExitStack() as stack:
        folder = _empty_folder(out) if out else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        run_until_signal(run_demo(folder, assets.write(folder, clients, steps)))


def _empty_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise UserError(f"{folder} is not empty; give --out a new folder")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write in {folder} ({error.strerror}); give --out another folder") from None
    return folder.absolute()
