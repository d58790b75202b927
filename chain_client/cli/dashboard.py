"""The `dashboard` command."""

import asyncio
from typing import Annotated

import platformdirs
import typer

from chain_client.chain.errors import RpcUnavailable
from chain_client.chain.rpc.connection import Connection
from chain_client.cli.common.options import Host, Json, option
from chain_client.cli.common.output import note, report, warn
from chain_client.cli.common.session import server_command


@server_command
async def dashboard(
    connection: Connection,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8890,
    host: Host = "127.0.0.1",
    history_rate: Annotated[
        int | None,
        option("Requests per second for past transactions. Default: 3, or 200 locally.", min=1, max=10_000),
    ] = None,
    as_json: Json = False,
) -> None:
    """Serve a live web page of the cluster's runs and pools, until stopped. Needs no wallet."""
    from chain_client.observe.dashboard.server import serve

    history = platformdirs.user_cache_path("chain-client") / "dashboard.sqlite3"
    async with serve(connection, history, host.strip(), port, history_rate) as url:
        report(as_json, {"url": url, "history": history}, [f"The dashboard is at {url}"])
        try:
            note(f"It shows {await connection.cluster_name()} at {connection.endpoint}.")
        except RpcUnavailable as error:
            warn(f"{error} (the page keeps trying)")
        note(f"History is kept in {history}. Press Ctrl-C to stop.")
        await asyncio.Event().wait()
