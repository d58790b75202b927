import pytest

from chain_client.observe.observer import Observer


@pytest.fixture
def heard():
    """An observer, whose `events` are all that it was told."""
    observer = Observer()
    observer.events = []
    observer.sinks.append(observer.events.append)
    return observer
