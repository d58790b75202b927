import pytest

from tests.localnet.programs.harness import Chain
from tests.localnet.programs.runs import Run


@pytest.fixture
def chain():
    return Chain()


@pytest.fixture
def run(chain):
    """Allocated and open to anyone, but not yet initialized."""
    return Run(chain)
