import pytest

from trainer.parallelism import shape


@pytest.fixture
def counted_here(monkeypatch):
    """The planner builds an unlisted family in this process, which saves the seconds that a child takes."""
    monkeypatch.setattr(shape, "call_in_child", lambda function, *arguments: function(*arguments))
    yield
    shape._build_in_child.cache_clear()
