"""The `localnet` command."""

import asyncio
import json
import signal
from contextlib import suppress
from typing import Annotated

import typer


def localnet(
    port: Annotated[
        int, typer.Option(help="RPC port; the WebSocket takes the next. 0 picks a free pair.")
    ] = 8899,
    speed: Annotated[float, typer.Option(help="Chain seconds in a real second. Embedded only.")] = 1.0,
    backend: Annotated[
        str,
        typer.Option(
            metavar="auto|embedded|validator",
            help="auto takes solana-test-validator if it is on the PATH and the speed is 1.",
        ),
    ] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print the URLs as one JSON document.")] = False,
) -> None:
    """Serve a Solana network on this machine, with Psyche's programs, until stopped."""
    with suppress(asyncio.CancelledError):
        asyncio.run(_serve(port, speed, backend.strip().lower(), as_json))


async def _serve(port: int, speed: float, backend: str, as_json: bool) -> None:
    task = asyncio.current_task()
    assert task is not None

    def stop() -> None:
        # A second signal must not interrupt the cleaning up.
        if not task.cancelling():
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup the hang-up is ignored, and stays so.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop)

    from localnet.network import serve

    async with serve(port, speed, backend) as network:
        if as_json:
            urls = {"rpc_url": network.rpc_url, "ws_url": network.ws_url, "backend": network.backend}
            print(json.dumps(urls), flush=True)
        else:
            print(
                f"RPC        {network.rpc_url}\n"
                f"WebSocket  {network.ws_url}\n"
                f"Back end   {network.backend}, at {speed:g}x real time\n"
                "Ready. Ctrl-C stops the network and forgets its state.",
                flush=True,
            )
        await network.wait()
