import json
import math

import pytest

from chain_client.observe.dashboard.charts import MOST_EVALS, MOST_POINTS, charts, signers
from chain_client.observe.dashboard.tx_index import Claim


def claim(signer, step, loss, speed=1000.0, **evals):
    return Claim(signer, step * 10, step, loss, speed, 500.0, 0.5, json.dumps(evals))


def curve(step):
    return 2 + 8 / math.sqrt(step)


def honest(names, steps):
    return [claim(name, step, curve(step)) for step in steps for name in names]


def in_order(claims):
    return sorted(claims, key=lambda each: each.time)


def test_nothing_makes_empty_series():
    drawn = charts([], 10)
    assert (drawn["step"], drawn["loss"]["value"], drawn["evals"]) == ([], [], [])


def test_witnesses_who_agree_are_averaged():
    drawn = charts([claim("a", 1, 4.0, 100), claim("b", 1, 5.0, 200)], 1)
    assert (drawn["loss"]["value"], drawn["tokens_per_sec"]["value"]) == ([4.5], [150])


def test_an_unknown_loss_is_a_gap():
    drawn = charts([claim("a", step, loss) for step, loss in enumerate([None, 4.0, None, 0.0, 3.0], 1)], 5)
    assert drawn["loss"]["value"] == [None, 4.0, None, None, 3.0]
    assert drawn["tokens_per_sec"]["value"] == [1000] * 5


@pytest.mark.parametrize("lie", [3e38, -3e38, 0.0, 1e-9, 99.0, None])
def test_a_constant_liar_among_three_changes_nothing(lie):
    steps = range(1, 60)
    lies = [claim("liar", step, lie, lie) for step in steps]
    drawn, truth = charts(in_order(honest("ab", steps) + lies), 60), charts(honest("ab", steps), 60)
    assert (drawn["loss"], drawn["tokens_per_sec"]) == (truth["loss"], truth["tokens_per_sec"])


@pytest.mark.parametrize("lie", [99.0, 1e-9])
def test_one_of_two_witnesses_or_a_lone_one_is_judged_by_the_steps_around(lie):
    claims = honest("a", [step for step in range(1, 60) if step != 40])
    drawn = charts(in_order([*claims, claim("liar", 20, lie), claim("liar", 40, lie)]), 60)
    expected = [None if step == 40 else curve(step) for step in range(1, 60)]
    assert drawn["loss"]["value"] == pytest.approx(expected, abs=1e-4)


def test_a_signer_has_one_vote_however_often_it_names_a_step():
    drawn = charts(honest("ab", [4]) + [claim("liar", 4, 50.0)] * 10, 20)
    assert drawn["loss"]["value"] == [6.0]


def test_a_false_step_does_not_stretch_the_axis():
    steps = range(5000, 5100)
    lies = [claim("liar", 1, 2.0), claim("liar", 2**32 - 1, 2.0)]
    assert charts(lies + honest("ab", steps) + lies, 5100)["step"] == list(steps)


def test_a_liar_who_invents_evaluations_crowds_out_nobody():
    lies = [claim("liar", s, 3.0, **{f"{s}-{n}": 1e30 for n in range(8)}) for s in range(1, 200)]
    drawn = charts([*lies, claim("a", 199, 3.0, arc=0.25)], 200)
    found = {series["name"]: series["value"][-1] for series in drawn["evals"]}
    assert (len(found), found["arc"]) == (9, 0.25)
    crowd = [claim(str(signer), 1, 3.0, **{str(signer): 0.5}) for signer in range(100)]
    assert len(charts(crowd, 1)["evals"]) == MOST_EVALS


def test_downsampling_keeps_the_curve_and_a_real_spike():
    claims = [c._replace(loss=40.0) if c.step == 3000 else c for c in honest("ab", range(1, 5001))]
    drawn = charts(claims, 5000)
    assert MOST_POINTS / 2 < len(drawn["step"]) <= MOST_POINTS
    assert (drawn["steps_per_point"], drawn["step"][-1]) == (16, 5000)
    assert drawn["loss"]["value"][-1] == pytest.approx(curve(5000), rel=1e-3)
    assert max(drawn["loss"]["value"]) < 10 < max(drawn["loss"]["high"]) == 40


def test_a_long_evaluation_has_every_point():
    (arc,) = charts([claim("a", step, 3.0, arc=step / 20_000) for step in range(1, 10_002)], 10_001)["evals"]
    assert arc["value"] == pytest.approx([min(32 * n + 16, 10_001) / 20_000 for n in range(313)], abs=1e-3)


def test_signers():
    first, second = signers([*honest("ba", [1]), claim("a", 4, 6.0)])
    assert first == {"wallet": "a", "witnesses": 2, "time": 40, "step": 4, "loss": 6.0, "efficiency": 0.5}
    assert (second["wallet"], second["witnesses"]) == ("b", 1)
