"""The `fetch` command."""

from pathlib import Path
from typing import Annotated

import typer

from chain_client.chain.programs.coordinator.run import Run
from chain_client.chain.rpc.connection import Connection
from chain_client.chain.wallet import load_wallet
from chain_client.cli.common.options import Json, RunId, WalletPath
from chain_client.cli.common.output import note, report
from chain_client.cli.common.session import chain_command
from chain_client.cli.train.options.peers import FindingOptions


@chain_command
async def fetch(
    connection: Connection,
    run_id: RunId,
    peers: FindingOptions,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The model's folder is made in here.")] = Path(),
    wallet: WalletPath = None,
    as_json: Json = False,
) -> None:
    """As a run's owner, get the latest snapshot that its members signed."""
    from chain_client.node.access import AccessPolicy
    from chain_client.node.checkpoint.fetch import fetch
    from chain_client.node.settings import Settings
    from chain_client.observe.log import TextLog

    reach = peers.network(connection.is_loopback)
    owner, settings = load_wallet(wallet), Settings(out, reach, AccessPolicy(local_chain=False))
    snapshot = await fetch(await Run.find(connection, run_id), owner, settings, TextLog(note))
    document = {
        "folder": snapshot.folder,
        "epoch": snapshot.id.epoch,
        "step": snapshot.id.step,
        "weights_hash": snapshot.id.weights_hash.hex(),
    }
    report(as_json, document, [str(snapshot.folder)])
