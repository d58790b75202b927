"""The `fetch` command."""

from pathlib import Path
from typing import Annotated

import typer

from chain_client.chain.programs.coordinator.run import Run
from chain_client.chain.rpc.connection import Connection
from chain_client.chain.wallet import load_wallet
from chain_client.cli.common.options import Json, RunId, WalletPath
from chain_client.cli.common.output import note, report
from chain_client.cli.common.peers import DiscoveryOptions
from chain_client.cli.common.session import chain_command
from chain_client.observe.log import TextLog


@chain_command
async def fetch(
    connection: Connection,
    run_id: RunId,
    peers: DiscoveryOptions,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to save the checkpoint.")] = Path(),
    wallet: WalletPath = None,
    as_json: Json = False,
) -> None:
    """As a run's owner, download the latest checkpoint that its clients signed."""
    from chain_client.node.access import AccessPolicy
    from chain_client.node.fetch import fetch
    from chain_client.node.settings import Settings

    network = peers.network(connection.is_loopback)
    owner, settings = load_wallet(wallet), Settings(out, network, AccessPolicy(local_chain=False))
    checkpoint = await fetch(await Run.find(connection, run_id), owner, settings, TextLog(note))
    document = {
        "folder": checkpoint.folder,
        "epoch": checkpoint.id.epoch,
        "step": checkpoint.id.step,
        "weights_hash": checkpoint.id.weights_hash.hex(),
    }
    report(as_json, document, [str(checkpoint.folder)])
