"""The batches that nobody trained, as far as a run's account still shows."""

from dataclasses import dataclass

from chain_client.protocol.assignment import BatchId
from chain_client.protocol.committee import quorum
from chain_client.protocol.round import LocalRound
from chain_client.protocol.state import STORED_ROUNDS, InstanceState, RunState
from chain_client.protocol.witness import health_score, is_late


@dataclass(frozen=True)
class UntrainedBatch:
    step: int
    samples: BatchId
    owner: bytes


def untrained_batches(state: InstanceState) -> list[UntrainedBatch]:
    """A round is judged by the next one's witnesses, which are complete only when that round is over."""
    coordinator, epoch = state.coordinator, state.coordinator.epoch_state
    # Outside an epoch the config can change, and with it the batches that the stored rounds would give.
    if not coordinator.run_state.in_round and coordinator.run_state is not RunState.Cooldown:
        return []
    found, newest = [], epoch.current_round.height
    for height in range(newest - STORED_ROUNDS + 1, newest - 1):
        stored, following = epoch.round_at(height), epoch.round_at(height + 1)
        if stored is None or following is None:
            continue
        round = LocalRound.open(state, stored, me=b"")
        timely = (w for w in following.witnesses if not is_late(w.broadcast_bloom, round.step + 1))
        filters = [witness.participant_bloom for witness in timely]
        needed = quorum(coordinator.config.witness_nodes, len(filters))
        found += [
            UntrainedBatch(round.step, samples, owner)
            for owner, samples in round.batches.items()
            if health_score(filters, owner) < needed
        ]
    return found
