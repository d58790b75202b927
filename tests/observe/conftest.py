import pytest

from chain_client.observe.observer import Observer


@pytest.fixture
def observer():
    """An observer that collects every event in `events`."""
    made = Observer()
    made.events = []
    made.sinks.append(made.events.append)
    return made
