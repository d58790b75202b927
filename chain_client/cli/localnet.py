"""The `localnet` command, and `localnet fund`."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer
from solders.pubkey import Pubkey

from chain_client.chain.amounts import format_amount, read_amount
from chain_client.chain.funds import LAMPORTS_PER_SOL, format_sol
from chain_client.chain.rpc.connection import Connection
from chain_client.chain.rpc.endpoint import Endpoint
from chain_client.chain.tx.sender import airdrop
from chain_client.chain.wallet import load_wallet
from chain_client.cli.common.help import PlainCommand, PlainGroup
from chain_client.cli.common.options import DEFAULT_RPC, Json, Rpc, WalletPath, option, wallet_address
from chain_client.cli.common.output import report
from chain_client.cli.common.signals import run_until_signal

_TOKEN = "test"
_AMOUNT = "1000"
_LAMPORTS = 2 * LAMPORTS_PER_SOL

app = typer.Typer(cls=PlainGroup)


@app.callback(invoke_without_command=True)
def localnet(
    context: typer.Context,
    port: Annotated[int, option("RPC port. The WebSocket uses the next. 0 picks a free pair.")] = 8899,
    speed: Annotated[float, option("Chain seconds per real second. Embedded back end only.")] = 1.0,
    backend: Annotated[
        str, option("auto, embedded or validator. auto uses solana-test-validator if installed, at speed 1.")
    ] = "auto",
    wallets: Annotated[
        list[str] | None,
        option("Run `fund` for this wallet at start-up. Repeatable.", None, "--fund", metavar="WALLET"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Serve a Solana network on this machine, with Psyche's programs, until stopped."""
    if context.invoked_subcommand is None:
        addresses = _addresses(wallets or [])
        run_until_signal(_serve(port, speed, backend.strip().lower(), addresses, as_json), is_normal_end=True)
    elif (port, speed, backend, wallets or None, as_json) != (8899, 1.0, "auto", None, False):
        raise typer.BadParameter("these options start a network; put the options of `fund` after `fund`")


@app.command(cls=PlainCommand)
def fund(
    wallets: Annotated[
        list[str] | None, typer.Argument(help="Addresses or wallet files. Default: your wallet.")
    ] = None,
    amount: Annotated[str, typer.Option(metavar="TOKENS", help="The amount for each wallet.")] = _AMOUNT,
    token: Annotated[str, typer.Option(metavar="NAME", help="Each name has its own mint.")] = _TOKEN,
    decimals: Annotated[int | None, option("The decimals of a new mint. Default: 6.", min=0, max=18)] = None,
    rpc: Rpc = DEFAULT_RPC,
    wallet: WalletPath = None,
    as_json: Json = False,
) -> None:
    """Give wallets test tokens on a running local network, and top them up to 2 SOL."""
    read_amount(amount)
    addresses = _addresses(wallets) if wallets else [load_wallet(wallet).pubkey()]
    report(as_json, *run_until_signal(_fund(Endpoint.parse(rpc), addresses, amount, token, decimals)))


async def _serve(port: int, speed: float, backend: str, wallets: Sequence[Pubkey], as_json: bool) -> None:
    from localnet.network import serve

    async with serve(port, speed, backend) as network:
        funded, lines = await _fund(Endpoint.parse(network.rpc_url), wallets) if wallets else ({}, [])
        report(
            as_json,
            {"rpc_url": network.rpc_url, "ws_url": network.ws_url, "backend": network.backend, **funded},
            [
                f"RPC        {network.rpc_url}",
                f"WebSocket  {network.ws_url}",
                f"Back end   {network.backend}, at {speed:g}x real time",
                *lines,
                "Ready. Ctrl-C stops the network and forgets its state.",
            ],
        )
        await network.wait()


async def _fund(
    endpoint: Endpoint,
    wallets: Sequence[Pubkey],
    amount: str = _AMOUNT,
    token: str = _TOKEN,
    decimals: int | None = None,
) -> tuple[dict[str, Any], list[str]]:
    """Returns the JSON document and the lines to print."""
    from chain_client.chain.programs.faucet import Faucet

    async with Connection(endpoint) as connection:
        faucet = await Faucet.open(connection, token, decimals)
        mint, funded = faucet.mint, []
        lines = [f"Test mint  {mint.address}, with {mint.decimals} decimals"]
        for wallet in wallets:
            units = (await faucet.give(wallet, amount)).units
            if (lamports := await connection.balance(wallet)) < _LAMPORTS:
                await airdrop(connection, wallet, _LAMPORTS - lamports)
                lamports = _LAMPORTS
            balance = format_amount(units, mint.decimals)
            funded.append({"address": wallet, "balance": balance, "lamports": lamports})
            lines.append(f"Wallet     {wallet} has {mint.format(units)} and {format_sol(lamports)}")
    return {"mint": mint.address, "decimals": mint.decimals, "wallets": funded}, lines


def _addresses(wallets: Sequence[str]) -> list[Pubkey]:
    return list(dict.fromkeys(map(wallet_address, wallets)))
