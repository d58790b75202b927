"""The one way that a command moves tokens: show, simulate, ask, send, report."""

import os
import sys
from typing import Annotated

import typer
from solders.signature import Signature

from chain_client.chain.amounts import format_amount
from chain_client.chain.funds import format_sol
from chain_client.chain.tx.prepared import PreparedTx
from chain_client.chain.tx.sender import Sender
from chain_client.cli.common.output import note, report
from chain_client.concurrency import in_daemon_thread
from chain_client.errors import UserError

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask. Needed where there is no terminal.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and simulate it, and send nothing.")]


async def spend(sender: Sender, proposal: PreparedTx, *, yes: bool, dry_run: bool, as_json: bool) -> None:
    """Asks only if the proposal has cautions, which are shown even with `yes`."""
    if not proposal.instructions:
        note(f"This will {proposal.action}.")
        report(as_json, _document(proposal, dry_run), ["Nothing was sent."])
        return
    rent = await proposal.require_sol(sender)
    note(f"This will {proposal.action}.")
    if proposal.mint:
        note(f"The token's mint is {proposal.mint.address}.")
    for caution in proposal.cautions:
        note(f"  ! {caution}")
    fee = await sender.simulate(proposal.instructions)
    costs = f"{format_sol(rent)} in rent for new accounts, and " if rent else ""
    note(f"The simulation succeeded. The wallet pays {costs}a fee of at most {format_sol(fee)}.")
    if dry_run:
        report(as_json, _document(proposal, dry_run, rent), ["This was a dry run, so nothing was sent."])
        return
    if proposal.cautions and not yes:
        await _ask()
    signature = await sender.send(proposal.instructions)
    report(
        as_json, _document(proposal, dry_run, rent, signature), [f"Done: {proposal.action}.", str(signature)]
    )


async def _ask() -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        raise UserError("there is no terminal to ask at, so nothing was sent; pass --yes to go ahead")
    print("Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    # Not input(), which would keep Ctrl-C waiting: on the event loop, or in a thread that holds stdin's lock.
    answer = await in_daemon_thread(os.read, sys.stdin.fileno(), 1024)
    if answer.strip().lower() not in (b"y", b"yes"):
        raise UserError("the answer was not yes, so nothing was sent")


def _document(
    proposal: PreparedTx, dry_run: bool, rent: int = 0, signature: Signature | None = None
) -> dict[str, object]:
    document = dict(proposal.facts)
    if mint := proposal.mint:
        amount = format_amount(proposal.units, mint.decimals)
        document |= {"mint": mint.address, "amount": amount, "base_units": proposal.units}
    outcome = {"dry_run": dry_run, "signature": signature}
    return document | {"rent_lamports": rent, "cautions": list(proposal.cautions), **outcome}
