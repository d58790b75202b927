"""The commands that set, fund and claim a run's rewards."""

from typing import Annotated

import typer

from chain_client.chain.programs.coordinator import admin
from chain_client.chain.programs.coordinator.run import Run
from chain_client.chain.programs.treasurer import Treasury
from chain_client.chain.tx.sender import Sender
from chain_client.cli.common.confirm import DryRun, Yes, spend
from chain_client.cli.common.options import Json, RunId, TreasurerIndex
from chain_client.cli.common.output import aligned, report, warn
from chain_client.cli.common.session import chain_command


@chain_command
async def set_future_epoch_rates(
    sender: Sender,
    run_id: RunId,
    earning_rate_total_shared: Annotated[
        str | None,
        typer.Option(
            envvar="EARNING_RATE_TOTAL_SHARED", metavar="AMOUNT", help="Shared by an epoch's clients."
        ),
    ] = None,
    slashing_rate_per_client: Annotated[
        str | None,
        typer.Option(
            envvar="SLASHING_RATE_PER_CLIENT", metavar="AMOUNT", help="Recorded, and never collected."
        ),
    ] = None,
    treasurer_index: TreasurerIndex = None,
    as_json: Json = False,
) -> None:
    """Set what each epoch pays, from the next one on: in tokens, or in points for a run with no treasurer."""
    if earning_rate_total_shared is None and slashing_rate_per_client is None:
        raise typer.BadParameter("give --earning-rate-total-shared, --slashing-rate-per-client, or both")
    run = await Run.find(sender.connection, run_id)
    treasury = await Treasury.find(run, treasurer_index)
    signature = await admin.set_rates(sender, run, earning_rate_total_shared, slashing_rate_per_client)
    rates = (await run.read()).state.clients_state.future_epoch_rates
    earning, slashing = rates.earning_rate_total_shared, rates.slashing_rate_per_client
    amount = treasury.mint.format if treasury else "{} points".format
    rows = {
        "Earning": f"{amount(earning)} an epoch, shared",
        "Slashing": f"{amount(slashing)} a client",
        "Transaction": signature,
    }
    document = {
        "run_id": run_id,
        "earning_points": earning,
        "slashing_points": slashing,
        "signature": signature,
    }
    report(as_json, document, [f"Set the rates of run {run_id!r}, from its next epoch on.", *aligned(rows)])
    if treasury and (held := (await treasury.vault()).units) < earning:
        warn(f"the vault holds only {amount(held)}; fund it with `chain-client treasurer-top-up-rewards`")


@chain_command
async def treasurer_top_up_rewards(
    sender: Sender,
    run_id: RunId,
    collateral_amount: Annotated[
        str, typer.Option(envvar="COLLATERAL_AMOUNT", metavar="AMOUNT", help="In tokens, such as 12.5.")
    ],
    treasurer_index: TreasurerIndex = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Move tokens into the vault that pays a run's clients. They cannot be taken back."""
    treasury = await Treasury.require(await Run.find(sender.connection, run_id), treasurer_index)
    proposal = await treasury.top_up(sender.payer.pubkey(), collateral_amount)
    await spend(sender, proposal, yes=yes, dry_run=dry_run, as_json=as_json)


@chain_command
async def treasurer_claim_rewards(
    sender: Sender,
    run_id: RunId,
    treasurer_index: TreasurerIndex = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="A claim never asks.")] = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Take the tokens that your wallet has earned in a run. Safe to repeat."""
    treasury = await Treasury.require(await Run.find(sender.connection, run_id), treasurer_index)
    proposal = await treasury.claim(sender.payer.pubkey())
    await spend(sender, proposal, yes=True, dry_run=dry_run, as_json=as_json)
