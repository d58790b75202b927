import math
import re
from dataclasses import replace

import pytest
from rich.cells import cell_len

from chain_client.node import events
from chain_client.observe.client_status import ClientStatus
from chain_client.observe.terminal.format import duration, scaled
from chain_client.observe.terminal.view import draw
from chain_client.protocol.state import RunState
from tests.observe.story import HOSTILE, HOSTILE_AS_TEXT, STARTED, phase, pictured, trained

BUSY = (
    events.Trouble("a witness did not land: it was too slow; try a higher --priority-fee or another --rpc"),
    events.Transferring("weights from peers", 4 * 10**8, 10**9),
    events.Evaluated("arc_easy", "acc", 0.41, 10, 100),
    events.Generated("The function ", "返回一个列表"),
    events.PeersChanged(tuple(f"{number:044}" for number in range(255))),
)


def shown(picture, now, size=(80, 24), log=("12:00:00 a line of the log",), is_unicode=True):
    return [
        re.sub(r"\x1b\[[0-9;]*m", "", row) for row in draw(picture, log, now, size, is_unicode=is_unicode)
    ]


def test_80_by_24_answers_a_contributors_questions():
    text = "\n".join(shown(*pictured(50, BUSY[1])))
    for words in [
        "tiny  Small talk",
        "epoch 3  step 51 of 1,000",
        "Training  you train and witness",
        "up to 1 min 30 s left",
        "2.0200 loss",
        "2.00k tokens/s here",
        "1.00k tokens/s in all",
        "48 of 48 results",
        "witnessed step 50",
        "landed 1 s ago",
        "1,500 points",
        "0.00025 SOL fees",
        "0.9997 SOL left",
        "3.00 │█",
        "Round 2.0 s",
        "400 ms",
        "Peers 1 · 4.50 kB/s",
        "9xQe…VFin",
        "1 worker on cpu",
        "40% of 1.00 GB",
        "a line of the log",
    ]:
        assert words in text


def test_more_room_shows_more():
    picture, now = pictured(120, *BUSY)
    small, large = ("\n".join(shown(picture, now, size)) for size in [(80, 24), (140, 50)])
    assert "another --rpc" in small
    for words in ("A model that chats", "hub org/model", "Lately", "arc_easy 0.410", "返回一个列表"):
        assert words in large
        assert words not in small


@pytest.mark.parametrize("is_unicode", [True, False])
@pytest.mark.parametrize(
    "size", [(1, 1), (9, 3), (40, 10), (71, 60), (200, 8), (72, 22), (80, 24), (81, 30), (230, 70)], ids=str
)
def test_it_fits_any_window(size, is_unicode):
    for picture, now in [(ClientStatus(), 0), pictured(120, *BUSY)]:
        rows = shown(picture, now, size, ["12:00:00 " + "長" * 300] * 200, is_unicode)
        assert len(rows) == size[1]
        assert max(map(cell_len, rows)) <= size[0]
        assert is_unicode or all(map(str.isascii, rows))


def test_every_phase_has_its_words():
    def status(state, role):
        return shown(*pictured(1, phase(state, role=role, seconds_left=None)))[1].strip("● ")

    assert len({status(state, "trainer") for state in RunState}) == len(RunState)
    assert status("WaitingForMembers", "joined") == "Waiting for members  1 of 2 joined, you too"
    assert status("RoundTrain", "outside") == "Others are training  not in this epoch"


def test_a_client_that_is_out_of_step_does_not_seem_to_train():
    warning = events.Trouble("out of step until the next epoch")
    text = "\n".join(shown(*pictured(2, warning, *(phase(step=step) for step in (4, 5, 6)))))
    assert "you train" not in text
    for words in ("Unhealthy", "no result for 3 rounds", warning.message):
        assert words in text


@pytest.mark.parametrize("loss", [math.nan, math.inf, 3e38])
def test_a_wild_loss_leaves_the_rest_in_place(loss):
    rows = shown(*pictured(120, trained(121, loss)), (100, 44))
    assert f" {loss:.4f}"[:8] in rows[5]
    assert "q quits" in rows[-1]


@pytest.mark.parametrize(
    "event",
    [
        replace(STARTED, run_id=HOSTILE),
        events.Described(HOSTILE, "", ""),
        events.Described("", HOSTILE, ""),
        events.Described("", "", HOSTILE),
        events.Evaluated(HOSTILE, "acc", 0.5, 1, 2),
        events.Generated("", HOSTILE),
        events.Generated(HOSTILE, ""),
        events.Trouble(HOSTILE),
        events.HealthChanged(False, HOSTILE),
        events.Planned(HOSTILE, ()),
    ],
    ids=lambda event: type(event).__name__,
)
def test_a_strangers_words_stay_text(event):
    rows = shown(*pictured(1, event), (140, 40))
    assert HOSTILE_AS_TEXT in "".join(rows)
    assert all(map(str.isprintable, rows))


def test_figures_are_rounded_as_people_would():
    assert [scaled(n) for n in (7, 999.4, 999.6, 12_345, 5e15)] == ["7", "999", "1.00k", "12.3k", "5000T"]
    assert [duration(s) for s in (59.6, 3599, 7260, 10**6)] == [
        "1 min 00 s",
        "59 min 59 s",
        "2 h 01 min",
        "11 days",
    ]
