"""The `pool` commands."""

import typer

from chain_client.cli.common.help import PlainCommand, PlainGroup
from chain_client.cli.pool.reading import list_, show
from chain_client.cli.pool.sending import claim, create, deposit, extract, fund, update

app = typer.Typer(
    cls=PlainGroup, help="Deposit tokens in a mining pool, and claim rewards.", no_args_is_help=True
)

app.command("list", cls=PlainCommand)(list_)
for command in (show, deposit, claim, create, update, extract, fund):
    app.command(cls=PlainCommand)(command)
