"""The dashboard beside the demo."""

import asyncio
import os
import sys
import webbrowser
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from threading import Thread

from chain_client.chain.programs.coordinator.run import Run
from chain_client.cli.common.output import note
from chain_client.observe.dashboard.server import serve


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


def _has_desktop() -> bool:
    """A script wants no window, and without a display a text browser would take over the terminal."""
    display = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return sys.stderr.isatty() and bool(display)
