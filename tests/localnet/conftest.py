import pytest

from tests.localnet.support import Chain


@pytest.fixture
def chain():
    return Chain()
