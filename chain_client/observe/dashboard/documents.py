"""A run as JSON. Whatever the chain counts in 64 bits is text, since a JSON reader would round a number."""

from collections import defaultdict
from typing import Any

from solders.pubkey import Pubkey

from chain_client.chain.programs.coordinator.run import Run
from chain_client.chain.programs.treasurer import Treasury
from chain_client.protocol.committee import Selection
from chain_client.protocol.liveness import phase_deadline
from chain_client.protocol.model import CheckpointLocation, GcsRepo, HubRepo, location_of
from chain_client.protocol.state import Coordinator, InstanceState
from chain_client.protocol.untrained import untrained_batches

Document = dict[str, Any]

CLOSED, UNREADABLE = "Closed", "Unreadable"


def stateless(run_id: str, account: Pubkey, phase: str, name: str = "", description: str = "") -> Document:
    unknown = dict.fromkeys(("epoch", "step", "total_steps", "members", "tokens", "parameters"))
    named = {"run_id": run_id, "account": str(account), "name": name, "description": description}
    return {**named, "phase": phase, **unknown}


def summary(run: Run, state: InstanceState) -> Document:
    coordinator, about = state.coordinator, state.metadata
    samples = coordinator.progress.epoch_start_data_index
    if coordinator.run_state.has_members:
        samples = max(samples, coordinator.epoch_state.current_round.data_index)
    return stateless(
        run.run_id, run.account_address, coordinator.run_state, about.name, about.description
    ) | {
        "epoch": coordinator.progress.epoch,
        "step": coordinator.progress.step,
        "total_steps": coordinator.config.total_steps,
        "members": len(coordinator.epoch_state.clients) if coordinator.run_state.has_members else 0,
        "tokens": str(samples * coordinator.llm.max_seq_len),
        "parameters": str(about.num_parameters) if about.num_parameters else None,
    }


def detail(run: Run, state: InstanceState, treasury: Treasury | None) -> Document:
    coordinator, roster, deadline = state.coordinator, state.clients_state, phase_deadline(state)
    llm = coordinator.llm
    rates = roster.current_epoch_rates if coordinator.run_state.has_members else roster.future_epoch_rates
    return {
        "since": float(coordinator.run_state_start_unix_timestamp),
        "deadline": deadline and float(deadline),
        "pending_pause": coordinator.pending_pause,
        "clients_needed": coordinator.config.init_min_clients,
        "clients": _clients(state),
        "points_per_epoch": str(rates.earning_rate_total_shared),
        "token": treasury and {"mint": str(treasury.mint.address), "decimals": treasury.mint.decimals},
        "owner": str(treasury.main_authority if treasury else run.main_authority),
        "client_version": state.client_version,
        "model": {
            "architecture": llm.architecture,
            "max_seq_len": llm.max_seq_len,
            "checkpoint": _checkpoint(llm.checkpoint),
        }
        if llm.max_seq_len
        else None,
    }


def _clients(state: InstanceState) -> list[Document]:
    coordinator, epoch, roster = state.coordinator, state.coordinator.epoch_state, state.clients_state
    members = (*epoch.exited_clients, *epoch.clients) if coordinator.run_state.has_members else ()
    states, witnessing = {client.id.signer: client.state for client in members}, _witnessing(coordinator)
    missed = defaultdict(list)
    for batch in untrained_batches(state):
        missed[batch.owner].append(batch.step)
    return [
        {
            "wallet": str(Pubkey(client.id.signer)),
            "state": states.get(client.id.signer),
            "joined_for_next_epoch": client.active == roster.next_active and not coordinator.run_state.halted,
            "witness": witnessing.get(client.id.signer),
            "missed_steps": missed[client.id.signer],
            "earned": str(client.earned),
            "slashed": str(client.slashed),
        }
        for client in roster.clients
    ]


def _witnessing(coordinator: Coordinator) -> dict[bytes, str]:
    """Of those who may witness now, who has. In Warmup every member may."""
    if not coordinator.run_state.in_epoch:
        return {}
    clients, round = coordinator.epoch_state.clients, coordinator.epoch_state.current_round
    elected = list(range(len(clients)))
    if coordinator.run_state.in_round:
        draw = Selection.of(coordinator.config, round)
        elected = [index for index in elected[: round.clients_len] if draw.witness_proof(index).witness]
    landed = {witness.proof.index for witness in round.witnesses}
    return {clients[index].id.signer: "landed" if index in landed else "awaited" for index in elected}


def _checkpoint(checkpoint: CheckpointLocation) -> Document:
    location = revision = None
    if isinstance(checkpoint, HubRepo):
        location, revision = checkpoint.repo_id, checkpoint.revision
    elif isinstance(checkpoint, GcsRepo):
        location = location_of(checkpoint)
    return {"kind": checkpoint.variant, "location": location, "revision": revision}
