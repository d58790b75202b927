import asyncio
import logging
import socket

import psutil
import pytest
from solders.pubkey import Pubkey

from chain_client.chain.errors import RpcUnavailable
from chain_client.chain.rpc import failover, http
from chain_client.chain.rpc.connection import Connection
from chain_client.chain.rpc.endpoint import Endpoint
from chain_client.chain.tx.sender import airdrop
from chain_client.errors import UserError
from tests.chain.support import API_KEY, refusal, response, result

NOBODY = Pubkey.from_bytes(bytes(range(32)))


async def test_transient_failures_are_retried(relay):
    relay.tamper["getBalance"] = [response(text="<html>busy</html>"), refusal(-32005, "Node is behind")]
    assert await relay.connection.balance(NOBODY) == 0
    assert relay.calls["getBalance"] == 3


async def test_retry_after_is_obeyed(relay):
    relay.tamper["getBalance"] = [response(status=429, headers={"Retry-After": "1"})]
    started = asyncio.get_running_loop().time()
    assert await relay.connection.balance(NOBODY) == 0
    assert asyncio.get_running_loop().time() - started >= 1


@pytest.mark.parametrize(
    ("answer", "message", "tries"),
    [
        (response(status=429), "limiting", 3),
        (response(status=502, text="<html>"), "HTTP 502", 3),
        (response(status=401), "401.*API key", 1),
        (response(status=302, headers={"Location": "/"}), "HTTP 302", 1),
        (response(text="[" * 5000), "Solana RPC", 3),
        (response(text="[]"), "Solana RPC", 3),
        (response(body=b"\xff"), "Solana RPC", 3),
        (result({"value": "much"}), "Solana RPC", 3),
        (response(body=bytes(3 << 20)), "over 2 MiB", 1),
        (refusal(7, f"bad key {API_KEY}\x1b[2J"), r"bad key \.\.\.\\x1b", 1),
    ],
)
async def test_every_failure_is_one_safe_line(relay, monkeypatch, caplog, answer, message, tries):
    monkeypatch.setattr(http, "MAX_REPLY_BYTES", 2 << 20)
    caplog.set_level(logging.DEBUG)
    relay.tamper["getBalance"] = [answer] * 3
    with pytest.raises(RpcUnavailable, match=message) as caught:
        await relay.connection.balance(NOBODY)
    assert relay.calls["getBalance"] == tries
    assert API_KEY not in f"{caught.value} {caplog.text}"


@pytest.mark.parametrize(("listens", "message"), [(False, "chain-client localnet"), (True, "0.05 s")])
async def test_a_dead_rpc(monkeypatch, listens, message):
    monkeypatch.setattr(failover, "RETRY_PAUSES", ())
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            monkeypatch.setattr(http, "TIMEOUT", 0.05)
            server.listen()
        async with Connection(Endpoint.parse(f"http://127.0.0.1:{server.getsockname()[1]}")) as connection:
            with pytest.raises(RpcUnavailable, match=message):
                await connection.genesis_hash()


def test_an_unusable_proxy_is_named_and_loopback_ignores_it(monkeypatch):
    monkeypatch.setenv("all_proxy", "gopher://127.0.0.1")
    monkeypatch.setenv("no_proxy", "")
    Connection(Endpoint.parse("localhost"))
    with pytest.raises(RpcUnavailable, match="ALL_PROXY"):
        Connection(Endpoint.parse("https://rpc.example"))


async def test_mainnet_is_known_behind_a_tunnel(relay):
    relay.tamper["getGenesisHash"] = [result("5eykt4UsFv8P8NJdTREpY1vzqKqZKvdpKuc147dw2N9d")]
    with pytest.raises(UserError, match="mainnet-beta"):
        await airdrop(relay.connection, NOBODY, 10**9)
    assert await relay.connection.cluster_name() == "a local network"


async def test_a_request_that_is_cancelled_at_any_point_leaves_no_socket_behind(connection):
    def sockets():
        return len(psutil.Process().net_connections())

    before = sockets()
    for turns in list(range(40)) * 3:
        request = asyncio.create_task(connection.balance(Pubkey.default()))
        for _ in range(turns):
            await asyncio.sleep(0)
        while request.cancel():  # noqa: ASYNC110 - nested task groups cancel more than once
            await asyncio.sleep(0)
        await connection.balance(Pubkey.default())
    assert sockets() - before < 10
