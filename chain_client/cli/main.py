"""The `chain-client` command."""

import sys

import typer

from chain_client.cli import check, pool, runs, status, train, wallets
from chain_client.cli.demo import demo
from chain_client.cli.fetch import fetch
from chain_client.cli.localnet import app as localnet
from chain_client.cli.plan import plan
from chain_client.errors import UserError
from chain_client.text import printable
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


app.command()(demo)
app.command(context_settings=train.CONTEXT)(train.train)
app.command()(plan)
app.command()(fetch)
app.add_typer(localnet, name="localnet")
app.add_typer(pool.app, name="pool")
app.command()(wallets.keygen)
app.command()(wallets.airdrop)
app.command()(status.status)
app.command()(check.check_config)
app.command()(runs.create_run)
app.command()(runs.update_config)
app.command()(runs.set_paused)
app.command()(runs.join_authorization_create)


def main() -> None:
    try:
        app()
    except (UserError, TrainerError, LocalnetError) as error:
        print(f"error: {printable(str(error), 2000)}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, UserError) else 1)
