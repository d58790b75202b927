import pytest

from tests.swarm.support import crowd


@pytest.fixture
async def listen():
    async with crowd() as start:
        yield start
