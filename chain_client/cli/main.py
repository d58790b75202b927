"""The `chain-client` command."""

import sys
from collections.abc import Callable

import typer

from chain_client.cli import access, keys, pool, rewards
from chain_client.cli.common.output import note
from chain_client.cli.dashboard import dashboard
from chain_client.cli.demo import demo
from chain_client.cli.localnet import app as localnet
from chain_client.cli.model.evaluate import evaluate, generate
from chain_client.cli.model.tokenize import tokenize
from chain_client.cli.run import check, dumps, list_runs, manage, status, tick
from chain_client.cli.run.fetch import fetch
from chain_client.cli.run.init import init_run
from chain_client.cli.run.serve_data import serve_data
from chain_client.cli.train import command as train
from chain_client.cli.train.doctor import doctor
from chain_client.cli.train.plan import plan
from chain_client.cli.train.predownload import predownload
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
_panel(
    "Train", demo, doctor, plan, predownload, status.status, dashboard, list_runs.list_runs, access.can_join
)
_panel(
    "Wallets and keys",
    keys.keygen,
    keys.airdrop,
    keys.create_static_p2p_identity,
    keys.show_static_p2p_identity,
)
_panel(
    "Own a run",
    tokenize,
    init_run,
    check.check_config,
    manage.create_run,
    manage.update_config,
    manage.set_paused,
    serve_data,
    fetch,
    manage.close_run,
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
_panel("Tools", tick.tick, tick.checkpoint, dumps.json_dump_run, dumps.json_dump_user)
app.add_typer(localnet, name="localnet", rich_help_panel="Tools")


def main() -> None:
    try:
        app()
    except (UserError, TrainerError, LocalnetError) as error:
        note(f"error: {error}")
        sys.exit(error.exit_code if isinstance(error, UserError) else 1)
