"""Writing a test as a script that acts on a simulated run."""

import inspect

from chain_client.node import events
from chain_client.protocol.state import ClientState
from tests.simulation.schedule import Schedule
from tests.simulation.world import play


def scenario(clients, *faults, **settings):
    """Makes `async def script(world, ...)` a test. The run needs `clients` for an epoch; none is started."""

    def decorate(script):
        def test(**arguments):
            play(
                lambda world: script(world, **arguments),
                Schedule.scripted(clients, *faults, **settings),
                0,
                print,
            )

        signature = inspect.signature(script)
        test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return test

    return decorate


def dropped(state):
    epoch = state.coordinator.epoch_state
    return {c.id.signer for c in (*epoch.clients, *epoch.exited_clients) if c.state is ClientState.Dropped}


def pending(state):
    return {client.id.signer for client in state.clients_state.pending}


def warnings_with(client, text):
    return [event for event in client.events(events.Trouble) if text in event.message]
