import asyncio
import base64
import time
from contextlib import aclosing
from dataclasses import replace
from email.utils import formatdate

import pytest
import zstandard
from solders.hash import Hash
from solders.pubkey import Pubkey

from chain_client.chain.errors import RpcUnavailable
from chain_client.chain.rpc import failover, http, subscription
from chain_client.chain.rpc.accounts import decode_accounts
from chain_client.chain.rpc.connection import Connection
from chain_client.chain.rpc.endpoint import Endpoint
from chain_client.chain.tx.confirm import read_status
from chain_client.chain.tx.sender import Sender
from chain_client.errors import UserError
from chain_client.protocol.layout import ACCOUNT_SIZE
from tests.chain.support import API_KEY, new_run, relayed, response, result, until

NOBODY = Pubkey.from_bytes(bytes(range(32)))
ELSEWHERE = result(str(Hash.new_unique()))


@pytest.fixture
async def spare(network, relay):
    async with relayed(network) as running:
        yield running


@pytest.fixture
async def both(relay, spare, monkeypatch):
    monkeypatch.setattr(failover, "FIRST_BACKOFF", 0.01)
    monkeypatch.setattr(failover, "LONGEST_BACKOFF", 0.05)
    async with Connection(relay.connection.endpoint, spare.connection.endpoint) as connection:
        yield connection


@pytest.fixture
async def run(owner):
    return await new_run(owner)


async def asking_until(connection, condition):
    async with asyncio.timeout(30):
        while not condition():
            await connection.balance(NOBODY)


async def test_it_fails_over_and_comes_back(both, relay, spare, run, owner, caplog):
    async with aclosing(replace(run, connection=both).follow()) as accounts:
        nonce = (await anext(accounts)).nonce
        coming = asyncio.ensure_future(anext(accounts))
        await until(lambda: relay.sockets)
        relay.down = True
        await Sender(both, owner.payer).send([run.tick(owner.payer.pubkey())])
        assert ((await coming).nonce, both.endpoint) == (nonce + 1, spare.connection.endpoint)
        await until(lambda: spare.sockets and relay.sockets[0].closed)
        relay.down = False
        await asking_until(both, lambda: len(relay.sockets) == 2 and spare.sockets[-1].closed)
    assert both.endpoint == relay.connection.endpoint
    switches = [record for record in caplog.records if record.name == failover.__name__]
    assert switches[-1].args == (relay.connection.endpoint,)
    assert API_KEY not in caplog.text


async def test_a_send_whose_endpoint_dies_lands_once(both, relay, run, owner):
    async def land_and_die(request):
        await relay.forward(request)
        relay.down = True
        return await response(status=502)(request)

    relay.tamper["sendTransaction"], before = [land_and_die], (await run.read()).nonce
    await Sender(both, owner.payer, idempotent=True).send([run.tick(owner.payer.pubkey())])
    assert (await run.read()).nonce == before + 1


async def test_the_socket_alone_fails_over(both, relay, spare, run):
    relay.refuses_sockets = True
    async with aclosing(replace(run, connection=both).follow()) as accounts:
        await anext(accounts)
        await until(lambda: spare.sockets)
    assert both.endpoint == relay.connection.endpoint


async def test_no_request_waits_twice_for_an_endpoint_that_hangs(both, relay, spare, monkeypatch):
    async def hang(_):
        await asyncio.Event().wait()

    relay.tamper = {"getBalance": [response(status=503), hang], "getGenesisHash": [hang]}
    monkeypatch.setattr(http, "TIMEOUT", 600)
    await asking_until(both, lambda: not relay.tamper["getGenesisHash"])
    assert (await both.balance(NOBODY), relay.calls["getBalance"]) == (0, 1)


async def test_endpoints_on_different_clusters_are_refused(relay, spare):
    spare.tamper["getGenesisHash"] = [ELSEWHERE]
    with pytest.raises(UserError, match="--rpc-2"):
        async with Connection(relay.connection.endpoint, spare.connection.endpoint):
            pass


async def test_one_that_was_down_at_first_is_checked_before_use(relay, spare):
    spare.down = True
    async with Connection(relay.connection.endpoint, spare.connection.endpoint) as connection:
        relay.down, spare.down, spare.tamper["getGenesisHash"] = True, False, [ELSEWHERE] * 9
        with pytest.raises(RpcUnavailable):
            await connection.balance(NOBODY)
    assert spare.calls["getBalance"] == 0


def test_loopback_means_every_endpoint():
    here, there = Endpoint.parse("localhost"), Endpoint.parse("https://rpc.example")
    assert Connection(here, Endpoint.parse("http://[::1]:1")).is_loopback
    assert not Connection(here, there).is_loopback
    assert not Connection(there, here).is_loopback


@pytest.mark.parametrize(
    "header", ["300", formatdate(time.time() + 7200, usegmt=True)], ids=["seconds", "date"]
)
async def test_a_long_retry_after_is_kept_by_every_request(both, relay, header):
    relay.tamper["getBalance"] = [response(status=429, headers={"Retry-After": header})] * 2
    for _ in range(2):
        with pytest.raises(RpcUnavailable, match="limiting"):
            await relay.connection.balance(NOBODY)
        assert await both.balance(NOBODY) == 0
    assert relay.calls["getBalance"] == 2


async def test_a_read_after_our_own_write_is_not_older_than_it(relay, owner, run):
    signature = await Sender(relay.connection, owner.payer).send([run.tick(owner.payer.pubkey())])
    slot = (await read_status(relay.connection, signature))[1].slot
    relay.tamper["getBalance"] = [result({"context": {"slot": slot - 1}, "value": 7})]
    assert await relay.connection.balance(NOBODY) == 0


async def test_an_endpoint_far_behind_is_left(both, relay, spare):
    spare.tamper["getBalance"] = relay.tamper["getBalance"] = [
        result({"context": {"slot": slot}, "value": value})
        for slot, value in ((1000, 1), (500, 2), (1001, 3))
    ]
    assert [await both.balance(NOBODY) for _ in range(2)] == [1, 3]
    assert both.endpoint == spare.connection.endpoint


async def test_a_false_slot_does_not_block_later_replies(relay):
    relay.tamper["getBalance"] = [result({"context": {"slot": 2**60}, "value": 7})]
    assert [await relay.connection.balance(NOBODY) for _ in range(3)] == [7, 0, 0]
    assert relay.calls["getBalance"] == 1 + 3 + 1


@pytest.mark.parametrize("compresses", [True, False])
async def test_a_quiet_socket_costs_no_whole_reads(relay, run, owner, monkeypatch, compresses):
    def slices():
        return sum("dataSlice" in str(request) for request in relay.requests)

    monkeypatch.setattr(subscription, "QUIET_SECONDS", 0.02)
    monkeypatch.setattr(subscription, "LOOPBACK_POLL_SECONDS", 20)
    relay.refuses_zstd = not compresses
    async with aclosing(replace(run, connection=relay.connection).follow()) as accounts:
        nonce = (await anext(accounts)).nonce
        coming = asyncio.ensure_future(anext(accounts))
        await until(slices)
        whole, received = relay.calls["getAccountInfo"] - slices(), relay.reply_bytes
        await until(lambda: slices() > 4)
        await owner.send([run.tick(owner.payer.pubkey())])
        assert (await coming).nonce == nonce + 1
    assert (relay.calls["getAccountInfo"] - slices(), len(relay.sockets)) == (whole, 1)
    assert 0 < relay.reply_bytes - received < 600 * slices()
    assert 0 < relay.notification_bytes < 2000 if compresses else relay.notification_bytes > ACCOUNT_SIZE


@pytest.mark.parametrize(
    ("data", "message"),
    [(zstandard.compress(bytes(11 << 20)), "larger than any account"), (b"junk" * 9, "not zstd")],
    ids=["huge", "junk"],
)
def test_decompression_is_bounded(data, message):
    account = {"lamports": 1, "owner": str(NOBODY), "data": [base64.b64encode(data).decode(), "base64+zstd"]}
    with pytest.raises(ValueError, match=message):
        decode_accounts({"context": {"slot": 1}, "value": account})
