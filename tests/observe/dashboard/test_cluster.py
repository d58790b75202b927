import asyncio
from contextlib import suppress
from types import SimpleNamespace

import pytest

from chain_client.chain.errors import RpcUnavailable
from chain_client.observe.dashboard import cluster


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only in sleep."""
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)

    async def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr(cluster, "time", clock)
    monkeypatch.setattr(cluster, "asyncio", SimpleNamespace(sleep=sleep, Lock=asyncio.Lock))
    return clock


async def test_requests_are_spaced_and_back_off_while_they_fail(clock):
    limiter, times = cluster.RateLimiter(per_second=4, max_backoff=5), []
    for fails in (False, False, True, True, True, True, False, False):
        with suppress(RpcUnavailable):
            async with limiter.request():
                times.append(clock.now - 100)
                if fails:
                    raise RpcUnavailable("limited")
    assert times == [0, 0.25, 0.5, 1.5, 3.5, 7.5, 12.5, 12.75]
