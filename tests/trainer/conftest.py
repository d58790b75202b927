import pytest

from trainer.models.folder import as_built
from trainer.parallelism.param_count import count


@pytest.fixture
def counted_here(monkeypatch):
    """The planner counts an unlisted family in this process, and spares the seconds that a child takes."""
    monkeypatch.setattr("trainer.parallelism.shape.take_census", lambda config: count(as_built(config)))
