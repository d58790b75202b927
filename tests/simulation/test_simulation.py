"""A few schedules of the thousand, and proof that the referee's checks can fail."""

from collections import Counter

import pytest

from chain_client.protocol import round
from chain_client.protocol.checkpoint_choice import EpochBoundary, tally
from chain_client.protocol.epoch import Epoch
from chain_client.protocol.state import ClientsState
from tests.simulation import custody
from tests.simulation.referee import Violation
from tests.simulation.schedule import Fault, Schedule, Trouble
from tests.simulation.world import simulate

QUICK_SEEDS = range(25)


def scripted(clients, *faults, cold_start_steps=0, **settings):
    config = Schedule.of(0).config | {
        "warmup_tokens": 0,
        "epoch_time": 30,
        "total_steps": 1000,
        "init_min_clients": clients,
        "min_clients": 1,
        "witness_nodes": 0,
        "batch_size_start": clients,
        "batch_size_end": clients,
    }
    return Schedule(clients, config | settings, cold_start_steps, tuple(Fault(*fault) for fault in faults))


def test_the_invariants_hold_through_every_kind_of_fault():
    counts = sum(map(simulate, QUICK_SEEDS), Counter())
    happenings = ["steps applied", "accusations", "snapshots fetched", "searches for a missed result"]
    assert all(counts[what] for what in [*happenings, *(f"faults: {kind}" for kind in Trouble)]), counts


def test_a_seed_replays_line_for_line():
    traces = [], []
    for trace in traces:
        simulate(1, trace.append)
    assert traces[0] == traces[1] and len(traces[0]) > 40


MUTATIONS = {
    "a missed result is skipped": (
        (round, "health_score", lambda *_: 0),
        (0, scripted(3, (Trouble.PARTITION, 8, 40, (0,)))),
        "applied different results",
    ),
    "a late witness is believed": (
        (round, "is_late", lambda *_: False),
        (2, scripted(3, (Trouble.LATE_WITNESS, 0, 70, (0, 1)), epoch_time=25)),
        "a result that nobody published",
    ),
    "lineages are not compared": (
        (Epoch, "_compare_lineage", lambda *_: None),
        (1, scripted(5, (Trouble.EQUIVOCATION, 0, 70, (0,)), cold_start_steps=1)),
        "on outvoted weights",
    ),
    "only one vote is counted": (
        (custody, "tally", lambda boundary, roster, votes, awaited: tally(boundary, roster, votes[:1], ())),
        (0, scripted(4, (Trouble.EQUIVOCATION, 0, 70, (0,)), cold_start_steps=1, epoch_time=14)),
        "began with different weights",
    ),
    "lost weights go unnoticed": (
        (EpochBoundary, "loses_training", lambda *_: False),
        (0, scripted(2, (Trouble.CRASH, 20, 30, (0, 1)))),
        "lost in silence",
    ),
    "nothing is saved at a dead end": (
        (Epoch, "has_weights", Epoch._can_apply),
        (
            0,
            scripted(
                2,
                (Trouble.PARTITION, 14, 40, (0,)),
                (Trouble.BLACKOUT, 28, 33, (1,)),
                (Trouble.CRASH, 30.4, 140, (0,)),
                epoch_time=100,
            ),
        ),
        "threw them away",
    ),
    "dropped clients do not tick": (
        (ClientsState, "find", lambda roster, key: any(c.id.signer == key for c in roster.pending)),
        (0, scripted(2, (Trouble.PARTITION, 0, 60, (0,)), total_steps=4, epoch_time=75)),
        "had not recovered",
    ),
}


@pytest.mark.parametrize(("mutation", "play", "verdict"), MUTATIONS.values(), ids=MUTATIONS)
def test_a_broken_rule_is_caught(mutation, play, verdict, monkeypatch):
    seed, schedule = play
    simulate(seed, schedule=schedule)
    monkeypatch.setattr(*mutation)
    with pytest.raises(Violation, match=verdict):
        simulate(seed, schedule=schedule)
