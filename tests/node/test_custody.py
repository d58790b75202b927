"""Whose word changes the model."""

from unittest.mock import Mock

import pytest

from chain_client.node.custody import Custody
from chain_client.protocol.model import HubCheckpoint
from chain_client.protocol.state import RunState
from chain_client.protocol.succession import Boundary
from tests.protocol import states

RESUMED = states.changed(
    states.waiting(1), progress={"epoch": 1, "step": 9}, epoch={"cold_start_epoch": True}
)
OTHER = {"checkpoint": HubCheckpoint("someone/else")}


@pytest.mark.parametrize(
    ("later", "by_a_member"),
    [
        (states.changed(states.entering(RESUMED, RunState.Warmup), llm=OTHER), True),
        (
            states.changed(
                states.entering(RESUMED, RunState.RoundTrain), llm=OTHER, roster={"next_active": 2}
            ),
            True,
        ),
        (states.changed(states.entering(RESUMED, RunState.Paused), llm=OTHER), False),
        (states.changed(RESUMED, llm=OTHER, roster={"next_active": 2}), False),
    ],
    ids=["as Warmup begins", "as training begins", "in a pause", "in a pause that we missed"],
)
def test_a_checkpoint_that_changes_while_the_run_goes_on_is_not_the_owners(later, by_a_member):
    custody = Custody(Mock(snapshots=list), Mock(), Mock(), Mock(), Mock())
    custody.observe(RESUMED)
    need = custody.need(RESUMED)
    custody.observe(later)
    assert (custody.need(RESUMED) == need) is by_a_member
    assert (Boundary.of(later).origin in custody._reported) is by_a_member
