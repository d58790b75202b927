"""The `keygen` and `airdrop` commands."""

from pathlib import Path
from typing import Annotated

import typer

from chain_client.chain import sender
from chain_client.chain.connection import Connection
from chain_client.chain.funds import format_sol, parse_sol
from chain_client.chain.wallet import create_wallet, load_wallet
from chain_client.cli.options import Json, WalletPath
from chain_client.cli.output import note, report
from chain_client.cli.session import chain_command


def keygen(
    file: Annotated[Path, typer.Argument(help="Where to write it. Must not exist.", readable=False)],
    as_json: Json = False,
) -> None:
    """Make a wallet in the Solana CLI's format, and print its address."""
    address = create_wallet(file).pubkey()
    note(f"Wrote {file}. Back it up and keep it secret: it is the only copy of this wallet's key.")
    report(as_json, {"address": address, "path": file}, [str(address)])


@chain_command
async def airdrop(
    connection: Connection,
    sol: Annotated[str, typer.Argument(help="How much, such as 2 or 0.5.")],
    wallet: WalletPath = None,
    as_json: Json = False,
) -> None:
    """Get test SOL from the faucet of a local network, devnet or testnet."""
    lamports, address = parse_sol(sol), load_wallet(wallet).pubkey()
    signature = await sender.airdrop(connection, address, lamports)
    balance = await connection.balance(address)
    received = f"{address} received {format_sol(lamports)} at {connection.endpoint}"
    document = {"address": address, "lamports": lamports, "balance": balance, "signature": signature}
    report(as_json, document, [f"{received}, and has {format_sol(balance)}."])
