from dataclasses import replace

import pytest

from chain_client.protocol.state import RunState
from chain_client.protocol.tick_and_join import (
    expected_share,
    join_is_due,
    phase_deadline,
    roster_is_full,
    tick_could_hurt,
    tick_time,
)
from tests.protocol import states
from tests.protocol.states import identity, wallet

TRAINING = states.next_round(states.warmup(2))
NEWCOMER = identity(9)


@pytest.mark.parametrize(
    ("run_state", "seconds"),
    [(RunState.Warmup, 20), (RunState.RoundTrain, 10), (RunState.RoundWitness, 2), (RunState.Cooldown, 5)],
)
def test_each_phase_has_its_own_length(run_state, seconds):
    state = states.entering(TRAINING, run_state)
    assert phase_deadline(state) == state.coordinator.run_state_start_unix_timestamp + seconds


def test_time_alone_cannot_end_a_pause_or_a_wait_for_too_few():
    assert phase_deadline(states.entering(TRAINING, RunState.Paused)) is None
    assert phase_deadline(states.waiting(1, init_min_clients=2)) is None
    assert phase_deadline(states.waiting(2, init_min_clients=2)) == 1003


def test_a_phase_of_no_length_lasts_a_second():
    assert phase_deadline(states.warmup(1, warmup_time=0)) == 1002


def test_one_client_ticks_on_time_and_the_turn_passes_on():
    state, first = states.warmup(4), []
    for _ in range(4):
        state = states.next_round(state)
        delays = [tick_time(state, wallet(n)) - phase_deadline(state) for n in range(4)]
        assert sorted(delays)[:2] == [0, 1]
        first.append(delays.index(0))
    assert sorted(first) == [0, 1, 2, 3]


def test_a_newcomer_ticks_after_every_member_and_a_bystander_never():
    roster = TRAINING.clients_state
    joined = replace(roster.clients[0], id=NEWCOMER, active=roster.next_active)
    state = states.changed(TRAINING, roster={"clients": (*roster.clients, joined)})
    assert tick_time(state, NEWCOMER.signer) > max(tick_time(state, wallet(n)) for n in range(2))
    assert tick_time(TRAINING, NEWCOMER.signer) is None


def test_a_dropped_client_ticks_through_a_cooldown_that_has_no_members_and_takes_no_joins():
    emptied = states.next_round(states.dropped(states.dropped(TRAINING, 0), 1))
    state = states.changed(states.cooldown(emptied), coordinator={"pending_pause": True})
    assert not join_is_due(state, identity(0))
    assert tick_time(state, wallet(0)) == phase_deadline(state) + 1


def test_a_tick_gives_way_to_missing_witnesses_and_a_bystanders_to_the_members():
    closing = states.entering(TRAINING, RunState.RoundWitness)
    assert tick_could_hurt(closing, wallet(0))
    assert not tick_could_hurt(states.witnessed(closing, "one", "other"), wallet(0))
    assert not tick_could_hurt(TRAINING, wallet(0))
    assert tick_could_hurt(TRAINING, NEWCOMER.signer)


@pytest.mark.parametrize("run_state", RunState)
def test_a_join_is_sent_only_where_it_counts(run_state):
    counts = run_state.in_round or run_state in (RunState.WaitingForMembers, RunState.Cooldown)
    assert join_is_due(states.entering(TRAINING, run_state), NEWCOMER) is counts


def test_a_member_rejoins_as_its_epoch_drains_unless_none_follows():
    draining = states.changed(TRAINING, epoch={"last_step": 3})
    assert not join_is_due(TRAINING, identity(0))
    assert join_is_due(draining, identity(0))
    assert not join_is_due(states.changed(draining, coordinator={"pending_pause": True}), identity(0))
    assert not join_is_due(states.changed(states.cooldown(TRAINING), config={"total_steps": 2}), identity(0))


def test_a_live_join_is_repeated_only_for_a_new_peer_key():
    assert not join_is_due(states.waiting(1), identity(0))
    assert join_is_due(states.waiting(1), replace(identity(0), p2p_identity=bytes(32)))


def test_the_roster_is_full_only_at_exactly_its_limit():
    full = [roster_is_full(states.waiting(n, global_batch_size_end=2), NEWCOMER.signer) for n in (1, 2, 3)]
    assert full == [False, True, False]
    assert not roster_is_full(states.waiting(2, global_batch_size_end=2), wallet(0))


def test_the_share_counts_on_the_clients_that_the_run_must_wait_for():
    assert expected_share(states.waiting(0), NEWCOMER.signer) == 12
    assert expected_share(states.waiting(0, init_min_clients=5), NEWCOMER.signer) == 3
    assert expected_share(TRAINING, NEWCOMER.signer) == 4
    assert expected_share(TRAINING, wallet(0)) == 6
