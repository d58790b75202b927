"""The pool's commands that send a transaction."""

from typing import Annotated

import typer
from solders.pubkey import Pubkey

from chain_client.chain.programs.mining_pool import admin, lender
from chain_client.chain.programs.mining_pool.state import read_pool
from chain_client.chain.tx.sender import Sender
from chain_client.cli.common.confirm import Confirmation, spend
from chain_client.cli.common.options import key_option
from chain_client.cli.common.session import chain_command
from chain_client.cli.pool.options import Index, amount_option

Amount = Annotated[str, amount_option("The amount, such as 12.5.")]
AmountOrAll = Annotated[str | None, amount_option("The amount. Default: all that is available.")]
_CAP = amount_option("The limit on total deposits.", allow_zero=True)
_METADATA = typer.Option(help="Up to 400 bytes, which anyone can read.")


@chain_command
async def deposit(sender: Sender, index: Index, amount: Amount, confirmation: Confirmation) -> None:
    """Deposit tokens. They cannot be withdrawn, and the pool's authority can take them."""
    pool = await read_pool(sender.connection, index)
    await spend(sender, await lender.deposit(pool, sender.payer.pubkey(), amount), confirmation)


@chain_command
async def claim(sender: Sender, index: Index, confirmation: Confirmation, amount: AmountOrAll = None) -> None:
    """Claim this wallet's share of the rewards."""
    pool = await read_pool(sender.connection, index)
    await spend(sender, await lender.claim(pool, sender.payer.pubkey(), amount), confirmation)


@chain_command
async def create(
    sender: Sender,
    confirmation: Confirmation,
    index: Index,
    mint: Annotated[Pubkey, key_option("The mint of the token to collect.")],
    cap: Annotated[str, _CAP] = "0",
    metadata: Annotated[str, _METADATA] = "",
) -> None:
    """Create a pool at an unused index, with this wallet as its permanent authority."""
    wallet = sender.payer.pubkey()
    tx = await admin.create(sender.connection, wallet, index, mint, cap, metadata)
    await spend(sender, tx, confirmation)


@chain_command
async def update(
    sender: Sender,
    confirmation: Confirmation,
    index: Index,
    cap: Annotated[str | None, _CAP] = None,
    freeze: Annotated[bool, typer.Option("--freeze", help="Stop deposits, extraction and claims.")] = False,
    unfreeze: Annotated[bool, typer.Option("--unfreeze", help="Undo --freeze.")] = False,
    metadata: Annotated[str | None, _METADATA] = None,
    enable_claiming: Annotated[
        bool, typer.Option("--enable-claiming", help="Let depositors claim. Cannot be undone.")
    ] = False,
    mint: Annotated[Pubkey | None, key_option("The reward token, with --enable-claiming.")] = None,
) -> None:
    """Change a pool, as its authority."""
    if freeze and unfreeze:
        raise typer.BadParameter("give --freeze or --unfreeze, not both")
    if enable_claiming != (mint is not None):
        raise typer.BadParameter("--enable-claiming and --mint, which names the reward token, go together")
    pool, frozen = await read_pool(sender.connection, index), freeze if freeze or unfreeze else None
    tx = await admin.update(
        pool, sender.payer.pubkey(), cap=cap, frozen=frozen, metadata=metadata, reward_mint=mint
    )
    await spend(sender, tx, confirmation)


@chain_command
async def extract(
    sender: Sender, index: Index, confirmation: Confirmation, amount: AmountOrAll = None
) -> None:
    """Withdraw the deposited tokens, as the pool's authority."""
    pool = await read_pool(sender.connection, index)
    await spend(sender, await admin.extract(pool, sender.payer.pubkey(), amount), confirmation)


@chain_command
async def fund(
    sender: Sender,
    confirmation: Confirmation,
    index: Index,
    amount: Amount,
    mint: Annotated[
        Pubkey | None, key_option("The reward token. Giving it enables claiming, permanently.")
    ] = None,
) -> None:
    """Pay reward tokens into a pool, for its depositors to claim."""
    pool = await read_pool(sender.connection, index)
    await spend(sender, await admin.fund(pool, sender.payer.pubkey(), amount, mint), confirmation)
