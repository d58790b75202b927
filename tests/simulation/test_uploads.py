"""Clients upload their checkpoints, and others continue from them."""

import asyncio
from pathlib import Path

from chain_client.errors import UserError
from chain_client.node import events
from chain_client.protocol.model import P2PCheckpoint
from chain_client.protocol.state import RunState
from tests.simulation.hub import UPLOADS
from tests.simulation.scenario import pending, scenario, warnings_with
from tests.simulation.trainer import read_weights


@scenario(2, min_clients=2)
async def test_a_run_whose_clients_all_left_continues_from_an_upload(world):
    world.hub.failing_uploads = 1
    first, other = world.client().start(upload=world.hub, keep_steps=1), world.client().start()
    reported = await first.wait_for(events.Uploaded, lambda event: event.signature)
    assert warnings_with(first, "503")
    for client in (first, other):
        await client.wait_for(events.Applied, lambda event: event.step > reported.step)
        assert len(client.loaded) == 1  # a report changes nobody's weights

    await other.kill()
    await world.wait_for(
        lambda state: (
            state.coordinator.run_state is RunState.WaitingForMembers and pending(state) == {first.key}
        )
    )
    step = world.coordinator.progress.step - 1
    assert (await first.wait_for(events.Uploaded, step=step)).signature
    await first.kill()
    assert read_weights(world.hub.folder(world.coordinator.llm.checkpoint)) == first.saved[step]

    second = world.client().start(upload=world.hub)
    final = await world.finish(second)
    assert second.loaded == [first.saved[step]]
    place = world.coordinator.llm.checkpoint
    assert isinstance(place, P2PCheckpoint) and place.repo_id == UPLOADS
    assert read_weights(world.hub.folder(place)) == read_weights(Path(final.folder))


@scenario(1, total_steps=30)
async def test_a_hub_that_is_down_holds_up_no_round_and_fails_the_exit(world):
    world.hub.failing_uploads = 1000
    client = world.client().start(upload=world.hub)
    assert isinstance(await client.exit(), UserError)
    assert [event.step for event in client.events(events.Finished)] == [29]
    assert not client.events(events.Uploaded) and world.coordinator.llm.checkpoint.repo_id != UPLOADS

    world.hub.failing_uploads = 0
    assert await client.start(upload=world.hub).exit() is None
    await asyncio.sleep(1)
    assert [event.step for event in client.events(events.Uploaded)] == [29]
