"""The pool's commands that send a transaction."""

from typing import Annotated

import typer
from solders.pubkey import Pubkey

from chain_client.chain.programs.mining_pool import admin, lender
from chain_client.chain.programs.mining_pool.state import read_pool
from chain_client.chain.tx.sender import Sender
from chain_client.cli.common.confirm import DryRun, Yes, spend
from chain_client.cli.common.options import Json, key_option
from chain_client.cli.common.session import chain_command
from chain_client.cli.pool.options import Index, amount_option

_CAP = amount_option("The most that may ever be deposited, in all.", allow_zero=True)
_METADATA = typer.Option(metavar="TEXT", help="Up to 400 bytes, which anyone can read.")


@chain_command
async def deposit(
    sender: Sender,
    index: Index,
    amount: Annotated[str, amount_option("How much, such as 12.5.")],
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Deposit tokens. They cannot be withdrawn, and the pool's authority can take them."""
    pool = await read_pool(sender.connection, index)
    proposal = await lender.deposit(pool, sender.payer.pubkey(), amount)
    await spend(sender, proposal, yes=yes, dry_run=dry_run, as_json=as_json)


@chain_command
async def claim(
    sender: Sender,
    index: Index,
    amount: Annotated[str | None, amount_option("How much. Otherwise all that can be claimed.")] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Claim this wallet's share of the rewards."""
    pool = await read_pool(sender.connection, index)
    proposal = await lender.claim(pool, sender.payer.pubkey(), amount)
    await spend(sender, proposal, yes=yes, dry_run=dry_run, as_json=as_json)


@chain_command
async def create(
    sender: Sender,
    index: Index,
    mint: Annotated[Pubkey, key_option("The token that it collects.")],
    cap: Annotated[str, _CAP] = "0",
    metadata: Annotated[str, _METADATA] = "",
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Create a pool at an unused index, with this wallet as its authority for ever."""
    wallet = sender.payer.pubkey()
    proposal = await admin.create(sender.connection, wallet, index, mint, cap, metadata)
    await spend(sender, proposal, yes=yes, dry_run=dry_run, as_json=as_json)


@chain_command
async def update(
    sender: Sender,
    index: Index,
    cap: Annotated[str | None, _CAP] = None,
    freeze: Annotated[bool, typer.Option("--freeze", help="Stop deposits, extraction and claims.")] = False,
    unfreeze: Annotated[bool, typer.Option("--unfreeze", help="Allow them again.")] = False,
    metadata: Annotated[str | None, _METADATA] = None,
    enable_claiming: Annotated[
        bool, typer.Option("--enable-claiming", help="Let depositors claim. Cannot be undone.")
    ] = False,
    mint: Annotated[Pubkey | None, key_option("The reward token, with --enable-claiming.")] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Change a pool, as its authority."""
    if freeze and unfreeze:
        raise typer.BadParameter("give --freeze or --unfreeze, not both")
    if enable_claiming != (mint is not None):
        raise typer.BadParameter("--enable-claiming and --mint, which names the reward token, go together")
    pool, frozen = await read_pool(sender.connection, index), freeze if freeze or unfreeze else None
    proposal = await admin.update(
        pool, sender.payer.pubkey(), cap=cap, frozen=frozen, metadata=metadata, reward_mint=mint
    )
    await spend(sender, proposal, yes=yes, dry_run=dry_run, as_json=as_json)


@chain_command
async def extract(
    sender: Sender,
    index: Index,
    amount: Annotated[str | None, amount_option("How much. Otherwise all that the vault holds.")] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Take deposited tokens out, as the pool's authority."""
    pool = await read_pool(sender.connection, index)
    proposal = await admin.extract(pool, sender.payer.pubkey(), amount)
    await spend(sender, proposal, yes=yes, dry_run=dry_run, as_json=as_json)


@chain_command
async def fund(
    sender: Sender,
    index: Index,
    amount: Annotated[str, amount_option("How much of the reward token.")],
    mint: Annotated[
        Pubkey | None, key_option("The reward token. The first time, this enables claiming for good.")
    ] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Pay rewards in, for the depositors to claim."""
    pool = await read_pool(sender.connection, index)
    proposal = await admin.fund(pool, sender.payer.pubkey(), amount, mint)
    await spend(sender, proposal, yes=yes, dry_run=dry_run, as_json=as_json)
