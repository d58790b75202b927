import pytest

from chain_client.chain.rpc import failover
from chain_client.chain.rpc.connection import Connection
from chain_client.chain.rpc.endpoint import Endpoint
from tests.chain.support import funded, relayed


@pytest.fixture
async def connection(network):
    async with Connection(Endpoint.parse(network.rpc_url)) as opened:
        yield opened


@pytest.fixture
async def owner(connection):
    return await funded(connection)


@pytest.fixture
async def relay(network, monkeypatch):
    monkeypatch.setattr(failover, "RETRY_PAUSES", (0.001, 0.001))
    async with relayed(network) as running:
        yield running
