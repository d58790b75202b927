"""The two JSON dumps, with the keys of Psyche's run-manager."""

from typing import Annotated, Any

import typer
from solders.pubkey import Pubkey

from chain_client.chain.programs.coordinator.run import Run
from chain_client.chain.programs.token import read_token_account
from chain_client.chain.programs.treasurer import Treasury
from chain_client.chain.rpc.connection import Connection
from chain_client.chain.wallet import load_wallet
from chain_client.cli.common.options import Address, RunId, TreasurerIndex, WalletPath
from chain_client.cli.common.output import say_json
from chain_client.cli.common.session import chain_command
from chain_client.protocol.state import (
    ClientsState,
    CoordinatorAccount,
    EpochClient,
    EpochRates,
    RosterClient,
)
from chain_client.protocol.tagged_enum import to_plain

Document = dict[str, Any]
AlwaysJson = Annotated[bool, typer.Option("--json", help="No effect: the output is always JSON.")]


@chain_command
async def json_dump_run(
    connection: Connection, run_id: RunId, treasurer_index: TreasurerIndex = None, as_json: AlwaysJson = False
) -> None:
    """Print a run, its clients and its treasury as JSON."""
    run = await Run.find(connection, run_id)
    treasury, account = await Treasury.find(run, treasurer_index), await run.read()
    authorities = {"join_authority": run.join_authority, "main_authority": run.main_authority}
    say_json(
        {
            "coordinator_instance": {"address": run.instance_address, **authorities},
            "coordinator_account": {"address": run.account_address, **_account(account)},
            "treasurer_run": await _treasury(treasury, account.state.clients_state) if treasury else None,
        }
    )


@chain_command
async def json_dump_user(
    connection: Connection,
    run_id: RunId,
    address: Address = None,
    treasurer_index: TreasurerIndex = None,
    wallet: WalletPath = None,
    as_json: AlwaysJson = False,
) -> None:
    """Print a wallet's state and rewards in a run as JSON."""
    user, run = address or load_wallet(wallet).pubkey(), await Run.find(connection, run_id)
    treasury, state = await Treasury.find(run, treasurer_index), (await run.read()).state
    entry, epoch = state.clients_state.find(bytes(user)), state.coordinator.epoch_state
    say_json(
        {
            "address": user,
            "lamports": await connection.balance(user),
            "coordinator_account": {
                "client": entry and _points(entry),
                "epoch_alive": _in_epoch(epoch.clients, user),
                "epoch_exited": _in_epoch(epoch.exited_clients, user),
            },
            "treasurer_participant": await _participant(treasury, user) if treasury else None,
        }
    )


def _account(account: CoordinatorAccount) -> Document:
    state, coordinator, roster = account.state, account.state.coordinator, account.state.clients_state
    epoch = coordinator.epoch_state
    return {
        "run_id": coordinator.run_id,
        "nonce": account.nonce,
        "setup": {
            "client_version": state.client_version,
            "metadata": to_plain(state.metadata),
            "model": to_plain(coordinator.model),
            "config": to_plain(coordinator.config),
        },
        "status": {
            "next_active": roster.next_active,
            "state": coordinator.run_state,
            "epoch": coordinator.progress.epoch,
            "step": coordinator.progress.step,
        },
        "epoch": {
            "clients": {
                "alive": {_id(client): client.state for client in epoch.clients},
                "exited": {_id(client): client.state for client in epoch.exited_clients},
            },
            "rates": {
                "current": _rates(roster.current_epoch_rates),
                "future": _rates(roster.future_epoch_rates),
            },
        },
        "clients": {_id(client): _points(client) for client in roster.clients},
        "accounting": {
            "max_active": max((client.active for client in roster.clients), default=0),
            "sum_earned": sum(client.earned for client in roster.clients),
            "sum_slashed": sum(client.slashed for client in roster.clients),
        },
    }


async def _treasury(treasury: Treasury, roster: ClientsState) -> Document:
    earned, vault = sum(client.earned for client in roster.clients), (await treasury.vault()).units
    unclaimed = max(earned - treasury.total_claimed, 0)
    burn = roster.current_epoch_rates.earning_rate_total_shared
    surplus = max(vault - unclaimed, 0)
    amounts = {
        "funded_collateral_amount": vault,
        "total_missing_collateral_amount": max(unclaimed - vault, 0),
        "total_surplus_collateral_amount": surplus,
        "burn_collateral_amount_per_epoch": burn,
    }
    return {
        "address": treasury.address,
        "index": treasury.index,
        "main_authority": treasury.main_authority,
        "join_authority": treasury.run.join_authority,
        "collateral_mint": treasury.mint.address,
        "total_claimed_earned_points": treasury.total_claimed,
        "total_claimable_earned_points": earned,
        "total_unclaimed_earned_points": unclaimed,
        # Scripts written for Psyche expect JSON numbers here. The points are exact.
        **{key: float(treasury.mint.tokens(units)) for key, units in amounts.items()},
        "estimated_funded_epochs_count": surplus / burn if burn else None,
    }


async def _participant(treasury: Treasury, user: Pubkey) -> Document:
    claimed = (await treasury.rewards(user)).claimed
    return {
        "collateral_mint": treasury.mint.address,
        "collateral_amount": (await read_token_account(treasury.run.connection, user, treasury.mint)).units,
        "claimed_earned_points": claimed,
        "claimed_collateral_amount": claimed,
    }


def _id(client: EpochClient | RosterClient) -> str:
    return str(Pubkey(client.id.signer))


def _points(client: RosterClient) -> Document:
    return {"active": client.active, "earned": client.earned, "slashed": client.slashed}


def _rates(rates: EpochRates) -> Document:
    return {"earning": rates.earning_rate_total_shared, "slashing": rates.slashing_rate_per_client}


def _in_epoch(clients: tuple[EpochClient, ...], user: Pubkey) -> Document | None:
    found = (client for client in clients if client.id.signer == bytes(user))
    return next(({"state": client.state, "exited_height": client.exited_height} for client in found), None)
