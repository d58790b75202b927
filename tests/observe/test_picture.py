import math
import pickle
from statistics import fmean

import pytest

from chain_client.node import events
from chain_client.observe.client_status import ClientStatus
from chain_client.observe.series import MOST_POINTS, DownsampledSeries
from tests.observe.story import PEER, WALLET, phase, pictured, trained


def test_a_rounds_time_and_the_speeds_follow_from_the_events():
    picture, now = pictured(20)
    assert picture.usual_round.seconds == 2
    assert picture.usual_round.parts == pytest.approx(
        {"compute": 0.4, "encode": 0.1, "apply": 0.25, "wait": 1.25}
    )
    assert (picture.own_speed, picture.run_speed, picture.bandwidth) == (2000, 1000, 4500)
    assert [picture.seconds_left(now + later) for later in (0, 30, 500)] == [90, 60, 0]


def test_a_pause_is_no_part_of_any_round():
    picture, now = pictured(3)
    picture = picture.after(phase("Paused", 4, role="outside", seconds_left=None), now + 2)
    assert (picture.run_speed, picture.seconds_left(now)) == (None, None)
    picture = picture.after(phase(step=4), now + 5000).after(phase(step=5), now + 5002)
    assert [each.seconds for each in picture.rounds] == [2] * 5


def test_a_result_counts_unless_its_batch_went_untrained():
    ours, theirs = (trained(4).first_sample, trained(4).last_sample), (0, 15)
    not_ours = events.Applied(77, 1, (), 0)
    picture, _ = pictured(4, events.Applied(3, 1, (theirs,), 0), events.Applied(4, 1, (ours,), 0), not_ours)
    assert (picture.results_published, picture.results_counted, picture.results_missed) == (4, 3, 1)


def test_a_silent_rpc_is_a_fault_even_when_nothing_is_being_sent():
    picture, now = pictured(2, phase("Paused", role="outside"))
    assert picture.fault(now + 65) is ClientStatus().fault(10**6) is None
    assert "RPC has not answered" in picture.fault(now + 100)
    assert picture.after(events.BalanceRead(1, 1), now + 100).fault(now + 100) is None


@pytest.mark.parametrize("ending", [phase("Cooldown", role="joined"), phase("Warmup", epoch=4)])
def test_being_dropped_is_a_fault_for_the_rest_of_the_epoch(ending):
    picture, now = pictured(2, events.Dropped(3, PEER, is_us=False))
    assert picture.fault(now) is None
    picture = picture.after(events.Dropped(3, WALLET, is_us=True), now)
    picture = picture.after(phase(step=4, role="outside"), now)
    assert "dropped" in picture.fault(now)
    assert picture.after(ending, now).fault(now) is None


def test_rounds_without_a_result_are_a_fault_but_not_an_epochs_last_two():
    picture, now = pictured(2, phase(step=4), phase(step=5), phase("RoundWitness", 5))
    assert picture.fault(now) is None
    picture = picture.after(phase(step=6), now)
    assert "no result for 3 rounds" in picture.fault(now)
    for relief in (trained(6), phase("Cooldown", 7, role="joined")):
        assert picture.after(relief, now).fault(now) is None
    onlooker, now = pictured(0, *(phase(step=step, role="outside") for step in range(1, 9)))
    assert onlooker.fault(now) is None


def test_a_transfer_is_forgotten_when_it_ends_or_goes_quiet():
    half = events.Transferring("upload", 5, 10)
    picture = ClientStatus().after(half, 0).after(events.Transferring("model download", 0, 0), 0)
    assert picture.transfers(1) == [half]
    assert picture.transfers(100) == []
    assert picture.after(events.Transferring("upload", 10, 10), 1).transfers(1) == []


def test_memory_stops_growing():
    picture, sizes = ClientStatus(), []
    for step in range(1, 4001):
        for event in (
            phase(step=step),
            trained(step),
            events.Received(step, f"wallet {step}", 1, 1, 1),
            events.Evaluated(f"task {step}", "acc", 0.5, 1, 2),
            events.Transferring(f"transfer {step}", 1, 2),
        ):
            picture = picture.after(event, step)
        if step in (1000, 4000):
            sizes.append(len(pickle.dumps(picture)))
    assert sizes[1] < 1.05 * sizes[0]


def test_a_long_curve_keeps_its_ends_and_its_means():
    curve = DownsampledSeries()
    for step in range(4096):
        curve = curve.plus(step, float(step))
    points = curve.by_step()
    assert len(points) == MOST_POINTS
    assert (min(points), max(points)) == (0, 4095)
    assert list(points.values()) == [fmean(range(first, first + 8)) for first in range(0, 4096, 8)]


def test_a_curve_skips_what_is_not_finite_and_follows_a_rewind():
    curve = DownsampledSeries()
    for step, loss in [(1, 5.0), (2, math.nan), (3, 4.0), (4, math.inf), (5, 3.0), (3, 9.0)]:
        curve = curve.plus(step, loss)
    assert curve.by_step() == {1: 5.0, 3: 9.0}
