"""A run as JSON. 64-bit counts are strings, since many JSON readers would round them as numbers."""

from collections import defaultdict
from typing import Any

from solders.pubkey import Pubkey

from chain_client.chain.programs.coordinator.run import Run
from chain_client.chain.programs.treasurer import Treasury
from chain_client.protocol.committee import Selection
from chain_client.protocol.model import LLM, GcsRepo, HubRepo, location_of
from chain_client.protocol.state import Coordinator, InstanceState
from chain_client.protocol.tick_and_join import phase_deadline
from chain_client.protocol.untrained import untrained_batches

JsonObject = dict[str, Any]

CLOSED, UNREADABLE = "Closed", "Unreadable"


def placeholder(run_id: str, account: Pubkey, phase: str, name: str = "", about: str = "") -> JsonObject:
    """The summary of a run whose state cannot be read."""
    unknown = dict.fromkeys(("epoch", "step", "total_steps", "members", "tokens", "parameters"))
    return dict(run_id=run_id, account=str(account), name=name, description=about, phase=phase, **unknown)


def summary(run: Run, state: InstanceState) -> JsonObject:
    coordinator, about, phase = state.coordinator, state.metadata, state.coordinator.run_state
    samples = coordinator.progress.epoch_start_data_index
    if phase.has_members:
        samples = max(samples, coordinator.epoch_state.current_round.data_index)
    return placeholder(run.run_id, run.account_address, phase, about.name, about.description) | {
        "epoch": coordinator.progress.epoch,
        "step": coordinator.progress.step,
        "total_steps": coordinator.config.total_steps,
        "members": len(coordinator.epoch_state.clients) if phase.has_members else 0,
        "tokens": str(samples * coordinator.llm.max_seq_len),
        "parameters": str(about.num_parameters) if about.num_parameters else None,
    }


def detail(run: Run, state: InstanceState, treasury: Treasury | None) -> JsonObject:
    coordinator, joined, deadline = state.coordinator, state.clients_state, phase_deadline(state)
    rates = joined.current_epoch_rates if coordinator.run_state.has_members else joined.future_epoch_rates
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
        "model": _model(coordinator.llm) if coordinator.llm.max_seq_len else None,
    }


def _clients(state: InstanceState) -> list[JsonObject]:
    coordinator, epoch, joined = state.coordinator, state.coordinator.epoch_state, state.clients_state
    members = (*epoch.exited_clients, *epoch.clients) if coordinator.run_state.has_members else ()
    states = {client.id.signer: client.state for client in members}
    witness_states, missed = _witness_states(coordinator), defaultdict(list)
    for batch in untrained_batches(state):
        missed[batch.owner].append(batch.step)
    return [
        {
            "wallet": str(Pubkey(client.id.signer)),
            "state": states.get(client.id.signer),
            "joined_for_next_epoch": client.active == joined.next_active and not coordinator.run_state.halted,
            "witness": witness_states.get(client.id.signer),
            "missed_steps": missed[client.id.signer],
            "earned": str(client.earned),
            "slashed": str(client.slashed),
        }
        for client in joined.clients
    ]


def _witness_states(coordinator: Coordinator) -> dict[bytes, str]:
    """Whether each elected witness has landed. In Warmup every member is elected."""
    if not coordinator.run_state.in_epoch:
        return {}
    clients, round = coordinator.epoch_state.clients, coordinator.epoch_state.current_round
    elected = list(range(len(clients)))
    if coordinator.run_state.in_round:
        selection = Selection.of(coordinator.config, round)
        elected = [index for index in elected[: round.clients_len] if selection.witness_proof(index).witness]
    landed = {witness.proof.index for witness in round.witnesses}
    return {clients[index].id.signer: "landed" if index in landed else "awaited" for index in elected}


def _model(llm: LLM) -> JsonObject:
    location = revision = None
    if isinstance(llm.checkpoint, HubRepo):
        location, revision = llm.checkpoint.repo_id, llm.checkpoint.revision
    elif isinstance(llm.checkpoint, GcsRepo):
        location = location_of(llm.checkpoint)
    checkpoint = {"kind": llm.checkpoint.variant, "location": location, "revision": revision}
    return {"architecture": llm.architecture, "max_seq_len": llm.max_seq_len, "checkpoint": checkpoint}
