"""The `chain-client` command."""

import sys
from collections.abc import Callable

import typer

from chain_client.cli import (
    access,
    check,
    dumps,
    identities,
    listing,
    pool,
    rewards,
    runs,
    status,
    upkeep,
    wallets,
)
from chain_client.cli.dashboard import dashboard
from chain_client.cli.demo import demo
from chain_client.cli.doctor import doctor
from chain_client.cli.evaluate import evaluate, generate
from chain_client.cli.fetch import fetch
from chain_client.cli.init_run import init_run
from chain_client.cli.localnet import app as localnet
from chain_client.cli.output import note
from chain_client.cli.plan import plan
from chain_client.cli.predownload import predownload
from chain_client.cli.serve_data import serve_data
from chain_client.cli.tokenize import tokenize
from chain_client.cli.train import command as train
from chain_client.errors import UserError
from localnet.errors import LocalnetError
from trainer.errors import TrainerError

app = typer.Typer(
    help="Train a language model with strangers, coordinated by a Solana program.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def _group() -> None: ...


def _panel(title: str, *commands: Callable[..., None]) -> None:
    for command in commands:
        app.command(rich_help_panel=title)(command)


app.command(rich_help_panel="Train", context_settings=train.CONTEXT)(train.train)
_panel("Train", demo, doctor, plan, predownload, status.status, dashboard, listing.list_runs, access.can_join)
_panel(
    "Wallets and keys",
    wallets.keygen,
    wallets.airdrop,
    identities.create_static_p2p_identity,
    identities.show_static_p2p_identity,
)
_panel(
    "Own a run",
    tokenize,
    init_run,
    check.check_config,
    runs.create_run,
    runs.update_config,
    runs.set_paused,
    serve_data,
    fetch,
    runs.close_run,
)
app.command("eval", rich_help_panel="Try a model")(evaluate)
_panel("Try a model", generate)
_panel(
    "Admit clients",
    access.join_authorization_create,
    access.join_authorization_delete,
    access.join_authorization_read,
    access.join_authorization_delegate,
)
_panel(
    "Tokens",
    rewards.set_future_epoch_rates,
    rewards.treasurer_top_up_rewards,
    rewards.treasurer_claim_rewards,
)
app.add_typer(pool.app, name="pool", rich_help_panel="Tokens")
_panel("Tools", upkeep.tick, upkeep.checkpoint, dumps.json_dump_run, dumps.json_dump_user)
app.add_typer(localnet, name="localnet", rich_help_panel="Tools")


def main() -> None:
    try:
        app()
    except (UserError, TrainerError, LocalnetError) as error:
        note(f"error: {error}")
        sys.exit(error.exit_code if isinstance(error, UserError) else 1)
