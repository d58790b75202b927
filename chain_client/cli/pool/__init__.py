"""The `pool` commands."""

import typer

from chain_client.cli.pool import reading, sending

app = typer.Typer(help="Mining pools: deposit tokens for compute, and claim rewards.", no_args_is_help=True)

app.command("list")(reading.list_)
app.command()(reading.show)
app.command()(sending.deposit)
app.command()(sending.claim)
app.command()(sending.create)
app.command()(sending.update)
app.command()(sending.extract)
app.command()(sending.fund)
