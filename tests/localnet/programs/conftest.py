from contextlib import ExitStack

import httpx
import pytest

from tests.localnet.programs.harness import Chain
from tests.localnet.programs.remote import TIMEOUT, RemoteChain
from tests.localnet.programs.runs import Run


@pytest.fixture
def chain():
    return Chain()


@pytest.fixture
def run(chain):
    """Allocated and open to anyone, but not yet initialized."""
    return Run(chain)


@pytest.fixture(params=["litesvm", "rpc"])
def connect(request, start_network):
    """Opens a chain: the test runs once on bare LiteSVM, and once against a `localnet` process."""
    with ExitStack() as stack:

        def connect(speed=None):
            if request.param == "litesvm":
                return Chain()
            network = start_network(speed) if speed else request.getfixturevalue("network")
            http = httpx.Client(base_url=network.rpc_url, timeout=TIMEOUT, trust_env=False)
            return RemoteChain(stack.enter_context(http))

        yield connect
