"""Joining a run, from the command line."""

from typing import Annotated

import typer
from solders.pubkey import Pubkey

from chain_client.chain.sender import Sender
from chain_client.chain.wallet import load_wallet
from chain_client.cli.env_file import EnvFile
from chain_client.cli.listing import choose_run
from chain_client.cli.options import Authorizer, key_option, parse_run_id
from chain_client.cli.output import warn
from chain_client.cli.peers import PeerOptions
from chain_client.cli.session import Chain, chain_command
from chain_client.cli.signals import run_until_signal
from chain_client.cli.train import unhonoured
from chain_client.cli.train.machine import CheckpointOptions, DeviceOptions, TrustOptions
from chain_client.cli.train.reporting import ReportOptions

# Upstream's other flags are left to `unhonoured`.
CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}


@chain_command
def train(
    chain: Chain,
    context: typer.Context,
    *,
    run_id: Annotated[
        str | None,
        typer.Option(
            "--run-id",
            "-r",
            envvar="RUN_ID",
            parser=parse_run_id,
            metavar="ID",
            help="The run's id. If not given, the first run that this client may join and can train.",
        ),
    ] = None,
    env_file: EnvFile = None,
    join_authority: Annotated[
        Pubkey | None, key_option("Without a run id, choose only among the runs of this join authority.")
    ] = None,
    authorizer: Authorizer = None,
    allowed: TrustOptions,
    devices: DeviceOptions,
    checkpoints: CheckpointOptions,
    peers: PeerOptions,
    audit_percent: Annotated[
        int,
        typer.Option(
            help="In this share of rounds, check one peer's work if there is time to spare.",
            min=0,
            max=100,
            rich_help_panel="Peers",
        ),
    ] = 0,
    reporting: ReportOptions,
) -> None:
    """Join a run and train until it finishes."""
    from chain_client.node import node
    from chain_client.node.settings import Settings
    from chain_client.swarm.identity import derive_identity
    from trainer.engine import follow, join_cluster

    cluster = join_cluster()
    if cluster and not cluster.leads:
        follow(cluster)
        return
    for warning in unhonoured.warnings_for(context):
        warn(warning)
    connection, payer = chain.connect(), load_wallet(chain.wallet)
    identity, pins = peers.identity(), devices.pins()
    network = peers.network(connection.is_loopback, peers.bind_p2p_port, peers.bind_p2p_interface)

    async def take_part() -> None:
        async with reporting.opened() as report, connection:
            settings = Settings(
                checkpoint_dir=checkpoints.folder,
                network=network,
                trust=await allowed.trust(connection),
                authorizer=authorizer,
                device=devices.device,
                pins=pins,
                parallelism_table=devices.parallelism_data,
                keep_steps=checkpoints.keep,
                concurrent_pieces=peers.max_concurrent_parameter_requests,
                allow_restart=checkpoints.allow_restart,
                linger=checkpoints.linger,
                audit_percent=audit_percent,
            )
            chosen = run_id or await choose_run(
                connection, payer.pubkey(), authorizer, join_authority, settings.trust
            )
            sender = Sender(connection, payer, chain.fees, routine=True)
            await node.train(sender, chosen, identity or derive_identity(chosen, payer), settings, report)

    run_until_signal(take_part())
