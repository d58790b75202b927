"""Coordinator states made by hand, for rules that need no chain."""

from dataclasses import replace

from chain_client import decode_coordinator
from chain_client.protocol import model
from chain_client.protocol.layout import ACCOUNT_SIZE, DISCRIMINATOR
from chain_client.protocol.state import (
    STORED_ROUNDS,
    ClientState,
    CoordinatorConfig,
    EpochClient,
    NodeIdentity,
    RosterClient,
    Round,
    RunState,
)

BLANK = DISCRIMINATOR + (1).to_bytes(8, "little") + bytes(ACCOUNT_SIZE - 16)
CONFIG = CoordinatorConfig(
    warmup_time=20,
    cooldown_time=5,
    max_round_train_time=10,
    round_witness_time=2,
    global_batch_size_warmup_tokens=0,
    epoch_time=100,
    total_steps=1000,
    init_min_clients=1,
    min_clients=1,
    witness_nodes=0,
    global_batch_size_start=12,
    global_batch_size_end=12,
    verification_percent=0,
    waiting_for_members_extra_time=3,
)
LLM = model.LLM(
    max_seq_len=8,
    cold_start_warmup_steps=0,
    architecture=model.LLMArchitecture.HfLlama,
    checkpoint=model.HubCheckpoint("owner/model"),
    data_type=model.LLMTrainingDataType.Pretraining,
    data_location=model.LocalData("data"),
    lr_schedule=model.ConstantLR(base_lr=0.5, warmup_init_lr=0.0, warmup_steps=8),
    optimizer=model.DistroOptimizer(1.0, None, 0.999, 8, 16, True),
)
_NESTING = {
    "coordinator": ["coordinator"],
    "roster": ["clients_state"],
    "config": ["coordinator", "config"],
    "progress": ["coordinator", "progress"],
    "epoch": ["coordinator", "epoch_state"],
    "llm": ["coordinator", "model", "LLM"],
}


def wallet(number):
    return bytes([number + 1]) * 32


def identity(number):
    return NodeIdentity(wallet(number), bytes([number + 101]) * 32)


def changed(state, **parts):
    """`changed(state, config={"min_clients": 2})`."""

    def descend(value, path, fields):
        if not path:
            return replace(value, **fields)
        return replace(value, **{path[0]: descend(getattr(value, path[0]), path[1:], fields)})

    for part, fields in parts.items():
        state = descend(state, _NESTING[part], fields)
    return state


def entering(state, run_state):
    since = state.coordinator.run_state_start_unix_timestamp + 1
    return changed(state, coordinator={"run_state": run_state, "run_state_start_unix_timestamp": since})


def waiting(clients, **config):
    """`clients` have joined a new run."""
    return changed(
        decode_coordinator(BLANK).state,
        coordinator={
            "run_state": RunState.WaitingForMembers,
            "run_state_start_unix_timestamp": 1000,
            "config": replace(CONFIG, **config),
            "model": model.Model(LLM),
        },
        progress={"step": 1},
        roster={
            "clients": tuple(RosterClient(identity(n), bytes(8), 0, 0, 1) for n in range(clients)),
            "next_active": 1,
        },
    )


def warmup(clients, **config):
    members = tuple(EpochClient(identity(n), ClientState.Healthy, 0) for n in range(clients))
    epoch = {"clients": members, "start_step": 1, "start_timestamp": 1001, "first_round": True}
    return changed(entering(waiting(clients, **config), RunState.Warmup), epoch=epoch)


def with_round(state, round):
    rounds, head = list(state.coordinator.epoch_state.rounds), round.height % STORED_ROUNDS
    rounds[head] = round
    return changed(state, epoch={"rounds": tuple(rounds), "rounds_head": head})


def witnessed(state, *witnesses):
    current = state.coordinator.epoch_state.current_round
    return with_round(state, replace(current, witnesses=(*current.witnesses, *witnesses)))


def dropped(state, number):
    clients = tuple(
        replace(client, state=ClientState.Dropped) if client.id == identity(number) else client
        for client in state.coordinator.epoch_state.clients
    )
    return changed(state, epoch={"clients": clients})


def next_round(state):
    epoch, config = state.coordinator.epoch_state, state.coordinator.config
    height = epoch.current_round.height + 1 if state.coordinator.run_state.in_round else 0
    staying = tuple(client for client in epoch.clients if client.state is ClientState.Healthy)
    leaving = [replace(c, exited_height=height - 1) for c in epoch.clients if c not in staying]
    state = changed(
        entering(state, RunState.RoundTrain),
        epoch={"clients": staying, "exited_clients": (*epoch.exited_clients, *leaving)},
        progress={"step": epoch.start_step + height},
        roster={"next_active": 2},
    )
    return with_round(
        state, Round((), height * config.global_batch_size_end, 77 + height, height, len(staying), 0)
    )


def cooldown(state):
    state = with_round(state, replace(state.coordinator.epoch_state.current_round, witnesses=()))
    return changed(entering(state, RunState.Cooldown), progress={"step": state.coordinator.progress.step + 1})
