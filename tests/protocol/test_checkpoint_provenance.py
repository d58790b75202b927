"""Who set the run's checkpoint: its owner, or a member."""

import pytest

from chain_client.protocol.checkpoint_choice import EpochBoundary
from chain_client.protocol.checkpoint_provenance import CheckpointProvenance
from chain_client.protocol.model import HubCheckpoint, P2PCheckpoint
from chain_client.protocol.state import RunState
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
    provenance = CheckpointProvenance(RESUMED)
    provenance.observe(later)
    assert (provenance.choices == 0) is by_a_member
    assert (EpochBoundary.of(later).origin in provenance._reported) is by_a_member


@pytest.mark.parametrize(("kind", "by_a_member"), [(P2PCheckpoint, True), (HubCheckpoint, False)])
def test_in_a_pause_only_a_p2p_checkpoint_is_a_members(kind, by_a_member):
    paused = states.changed(
        states.entering(RESUMED, RunState.Paused), llm={"checkpoint": P2PCheckpoint("someone/else")}
    )
    provenance = CheckpointProvenance(paused)
    provenance.observe(later := states.changed(paused, llm={"checkpoint": kind("someone/else")}))
    assert (provenance.choices == 0) is by_a_member
    assert (
        provenance._reported == CheckpointProvenance(later)._reported
    )  # or a restart would change a client's weights
