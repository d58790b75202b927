"""The `train` command."""

import os
import sys
from contextlib import ExitStack, suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import platformdirs
import typer
from solders.pubkey import Pubkey

from chain_client.chain.sender import Sender
from chain_client.chain.wallet import load_wallet
from chain_client.cli import network, unhonoured
from chain_client.cli.env_file import EnvFile
from chain_client.cli.listing import choose_run
from chain_client.cli.options import Authorizer, key_option, parse_run_id
from chain_client.cli.output import warn
from chain_client.cli.session import Chain, chain_command
from chain_client.cli.signals import run_until_signal
from chain_client.errors import UserError

if TYPE_CHECKING:
    from chain_client.node.events import Event, Report

# Upstream's other flags are left to `unhonoured`.
CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}


class Logs(StrEnum):
    console = "console"
    json = "json"
    none = "none"
    tui = "tui"
    tui_and_console = "tui-and-console"


def _option(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, rich_help_panel=panel, help=help, **more)


def _pin(help: str, variable: str | None) -> Any:
    return _option("Devices", f"{help} Planned if not given.", envvar=variable, min=1)


@chain_command
def train(
    chain: Chain,
    context: typer.Context,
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
    allow_path: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="DIR", help="Let a public run read its model or data in this folder. Repeatable."
        ),
    ] = None,
    logs: Annotated[
        Logs, typer.Option(envvar="LOGS", case_sensitive=False, metavar="console|json|none")
    ] = Logs.console,
    write_log: Annotated[
        Path | None, typer.Option(envvar="WRITE_LOG", help="Also append the log to this file.")
    ] = None,
    device: Annotated[str, _option("Devices", "auto, cpu, mps, cuda, cuda:N or cuda:X,Y,Z.")] = "auto",
    parallelism_auto: Annotated[
        bool,
        _option(
            "Devices",
            "Plan whatever is not pinned. Always on.",
            "--parallelism-auto",
            envvar="PARALLELISM_AUTO",
        ),
    ] = True,
    data_parallelism: Annotated[int | None, _pin("Workers that share the batch.", "DATA_PARALLELISM")] = None,
    tensor_parallelism: Annotated[
        int | None, _pin("Workers that share each layer.", "TENSOR_PARALLELISM")
    ] = None,
    micro_batch_size: Annotated[int | None, _pin("Samples in one forward pass.", "MICRO_BATCH_SIZE")] = None,
    shards: Annotated[int | None, _pin("Data-parallel workers that split the weights.", None)] = None,
    parallelism_data: Annotated[
        Path | None, _option("Devices", "A parallelism_data.json, honoured where its entry fits.")
    ] = None,
    checkpoint_dir: Annotated[
        Path | None,
        _option("Checkpoints", "Where to save. A per-user folder if not given.", envvar="CHECKPOINT_DIR"),
    ] = None,
    keep_steps: Annotated[
        int, _option("Checkpoints", "How many to keep. The newest always stays.", envvar="KEEP_STEPS", min=0)
    ] = 3,
    delete_old_steps: Annotated[
        bool, _option("Checkpoints", "Remove the others.", envvar="DELETE_OLD_STEPS")
    ] = True,
    allow_restart: Annotated[
        bool,
        _option("Checkpoints", "If nobody has the latest weights, go on from older ones.", "--allow-restart"),
    ] = False,
    linger: Annotated[
        float, _option("Checkpoints", "Seconds to serve the final weights to clients that lack them.", min=0)
    ] = 30.0,
    audit_percent: Annotated[
        int,
        _option(
            "Peers",
            "In this share of rounds, check one peer's work if there is time to spare.",
            min=0,
            max=100,
        ),
    ] = 0,
    peer: network.GivenPeers = None,
    bind_p2p_port: network.BindPort = 0,
    bind_p2p_interface: network.BindInterface = None,
    iroh_relay: network.RelayChoice = None,
    iroh_discovery: network.DiscoveryChoice = None,
    identity_secret_key_path: Annotated[
        Path | None,
        _option(
            "Peers",
            "A peer key of 32 raw bytes. Derived from the wallet if not given.",
            "--identity-secret-key-path",
            "-i",
            envvar="IDENTITY_SECRET_KEY_PATH",
        ),
    ] = None,
    max_concurrent_parameter_requests: Annotated[
        int,
        _option(
            "Peers",
            "Pieces of a model to fetch at once.",
            envvar="MAX_CONCURRENT_PARAMETER_REQUESTS",
            min=1,
            max=64,
        ),
    ] = 8,
) -> None:
    """Join a run and train until it finishes."""
    from chain_client.node import node
    from chain_client.node.settings import Settings
    from chain_client.node.trust import Trust
    from chain_client.swarm.identity import derive_identity, given_identity
    from trainer.engine import follow, join_cluster
    from trainer.parallelism import Pins

    cluster = join_cluster()
    if cluster and not cluster.leads:
        follow(cluster)
        return
    for warning in unhonoured.warnings_for(context):
        warn(warning)
    if not parallelism_auto:
        warn("PARALLELISM_AUTO=false has no effect: what is not pinned by its own flag is planned")
    connection, payer = chain.connect(), load_wallet(chain.wallet)
    identity = given_identity(identity_secret_key_path, os.environ.get("RAW_IDENTITY_SECRET_KEY"))
    pins = Pins(data_parallelism, tensor_parallelism, micro_batch_size, shards)
    reach = network.choose_network(
        connection.is_loopback, bind_p2p_port, bind_p2p_interface, iroh_relay, iroh_discovery, peer or ()
    )

    async def take_part(report: "Report") -> None:
        async with connection:
            settings = Settings(
                checkpoint_dir=checkpoint_dir or platformdirs.user_data_path("chain-client") / "checkpoints",
                network=reach,
                trust=Trust(await connection.is_local_network(), tuple(allow_path or ())),
                authorizer=authorizer,
                device=device,
                pins=pins,
                parallelism_table=parallelism_data,
                keep_steps=keep_steps if delete_old_steps else None,
                concurrent_pieces=max_concurrent_parameter_requests,
                allow_restart=allow_restart,
                linger=linger,
                audit_percent=audit_percent,
            )
            chosen = run_id or await choose_run(
                connection, payer.pubkey(), authorizer, join_authority, settings.trust
            )
            sender = Sender(connection, payer, chain.fees, routine=True)
            await node.train(sender, chosen, identity or derive_identity(chosen, payer), settings, report)

    with ExitStack() as files:
        run_until_signal(take_part(_reporter(logs, write_log, files)))


def _reporter(logs: Logs, file: Path | None, files: ExitStack) -> "Report":
    from chain_client.observe.log import JsonLog, TextLog, warnings_as_events

    if logs in (Logs.tui, Logs.tui_and_console):
        warn(f"--logs {logs} prints plain lines: this client has no terminal interface")
    streams = [] if logs is Logs.none else [sys.stdout]
    try:
        streams += [files.enter_context(file.open("a", encoding="utf-8"))] if file else []
    except OSError as error:
        raise UserError(
            f"cannot write the log {file} ({error.strerror}); choose another --write-log"
        ) from None
    sinks = [JsonLog(stream) if logs is Logs.json else TextLog(stream) for stream in streams]

    def report(event: "Event") -> None:
        for sink in list(sinks):
            try:
                sink(event)
            except OSError as error:  # a full disk or a closed pipe is no reason to lose an epoch
                sinks.remove(sink)
                with suppress(OSError):
                    warn(f"a log can no longer be written ({error.strerror}); training goes on without it")

    files.enter_context(warnings_as_events(report))
    return report
