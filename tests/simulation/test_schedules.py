"""A few schedules of the thousand, and proof that the referee's checks can fail."""

import os
import subprocess
import sys
from collections import Counter
from functools import cache

import pytest

from chain_client.node.checkpoint import voting
from chain_client.protocol import round
from chain_client.protocol.checkpoint_choice import EpochBoundary, tally
from chain_client.protocol.epoch import Epoch
from chain_client.protocol.state import ClientsState
from tests.simulation.referee import Violation
from tests.simulation.schedule import FaultKind, Schedule
from tests.simulation.world import simulate

QUICK_SEEDS = [*range(24), 778]  # in the last, a lone client misses its epoch's end
counts_of = cache(simulate)
scripted = Schedule.scripted


@pytest.mark.parametrize("seed", QUICK_SEEDS)
def test_the_invariants_hold(seed):
    assert counts_of(seed)["epochs begun"]


def test_the_quick_seeds_meet_every_kind_of_fault():
    counts = sum(map(counts_of, QUICK_SEEDS), Counter())
    happenings = ["steps applied", "health checks", "checkpoints fetched", "queries for a missing result"]
    assert all(counts[what] for what in [*happenings, *(f"faults: {kind}" for kind in FaultKind)]), counts


def test_a_seed_replays_line_for_line_in_another_process():
    simulate(1, (trace := []).append)
    command = [sys.executable, "-m", "tests.simulation", "--seed", "1"]
    replay = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONHASHSEED": "random"})
    assert replay.splitlines() == trace and len(trace) > 50


LIAR = FaultKind.EQUIVOCATION, 0, 70, (0,)
MUTATIONS = {
    "a missed result is skipped": (
        (round, "health_score", lambda *_: 0),
        (0, scripted(3, (FaultKind.PARTITION, 8, 40, (0,)))),
        "applied different results",
    ),
    "a late witness is believed": (
        (round, "is_late", lambda *_: False),
        (
            5,
            scripted(
                2,
                (FaultKind.LATE_WITNESS, 0, 70, (0,)),
                (FaultKind.WORKER_CRASH, 12, 13, (1,)),
                epoch_time=60,
            ),
        ),
        "a result that nobody published",
    ),
    "state hashes are not compared": (
        (Epoch, "_compare_state_hash", lambda *_: None),
        (0, scripted(5, LIAR, cold_start_steps=1)),
        "on outvoted weights",
    ),
    "only one vote is counted": (
        (voting, "tally", lambda boundary, roster, votes, awaited: tally(boundary, roster, votes[:1], ())),
        (0, scripted(4, LIAR, cold_start_steps=1, epoch_time=14)),
        "taken for lost",
    ),
    "lost weights go unnoticed": (
        (EpochBoundary, "loses_training", lambda *_: False),
        (0, scripted(2, (FaultKind.CRASH, 20, 30, (0, 1)))),
        "lost in silence",
    ),
    "nothing is saved after a result is lost": (
        (Epoch, "has_weights", Epoch._can_apply),
        (
            0,
            scripted(
                2,
                (FaultKind.PARTITION, 14, 40, (0,)),
                (FaultKind.RPC_OUTAGE, 25.6, 30.6, (1,)),
                (FaultKind.CRASH, 28, 140, (0,)),
                epoch_time=100,
            ),
        ),
        "threw them away",
    ),
    "dropped clients do not tick": (
        (
            ClientsState,
            "find",
            lambda roster, key: next((c for c in roster.pending if c.id.signer == key), None),
        ),
        (0, scripted(2, (FaultKind.PARTITION, 0, 60, (0,)), total_steps=4, epoch_time=75)),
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


def test_clients_that_diverge_and_each_keep_their_own_checkpoint_are_caught(monkeypatch):
    async def own_choice(election, *_):
        return election.holds

    schedule = scripted(2, LIAR, cold_start_steps=1, epoch_time=14)
    monkeypatch.setattr(Epoch, "_compare_state_hash", lambda *_: None)
    simulate(0, schedule=schedule)  # the vote alone brings them together again
    monkeypatch.setattr(voting.CheckpointVoting, "elect", own_choice)
    with pytest.raises(Violation, match="began with different weights"):
        simulate(0, schedule=schedule)
