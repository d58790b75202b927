"""A reply with one broken field is an RPC failure, and never a panic in solders."""

import pytest
from solders.pubkey import Pubkey

from chain_client.chain.errors import RpcUnavailable
from chain_client.chain.programs.coordinator import history
from chain_client.chain.programs.coordinator.run import Run
from chain_client.chain.programs.faucet import Faucet
from chain_client.chain.programs.mining_pool.depositors import rank
from chain_client.chain.programs.mining_pool.state import list_pools, read_pool
from chain_client.chain.tx.confirm import read_status
from chain_client.chain.tx.sender import Sender
from tests.chain.pools import OpenPool
from tests.chain.support import new_run, result

NOT_AN_RPC = "Solana RPC"
BAD_HISTORY = [
    ("getSignaturesForAddress", (0, "signature"), "0!"),
    ("getSignaturesForAddress", (0, "signature"), None),
    ("getSignaturesForAddress", (0,), 7),
    ("getTransaction", ("transaction",), ["!!", "base64"]),
    ("getTransaction", ("transaction",), ["AAAA", "base64"]),
    ("getTransaction", ("transaction",), ["AAAA", "base58"]),
    ("getTransaction", ("meta", "loadedAddresses"), {"writable": ["0!"], "readonly": []}),
    ("getTransaction", ("meta", "loadedAddresses"), {"writable": [], "readonly": [1]}),
    ("getTransaction", ("meta",), "text"),
]


def spoil(relay, method, path, value, times=100):
    async def answer(request):
        reply = await relay.forward(request)
        *parents, field = path
        holder = reply["result"]
        for step in parents:
            holder = holder[step]
        holder[field] = value
        return reply

    relay.tamper = {method: [answer] * times}


async def test_a_blockhash(relay, owner):
    tick = [(await new_run(owner)).tick(owner.payer.pubkey())]
    sender = Sender(relay.connection, owner.payer)
    for field, value in [("blockhash", "0!"), ("blockhash", "11"), ("lastValidBlockHeight", "9")]:
        spoil(relay, "getLatestBlockhash", ("value", field), value)
        with pytest.raises(RpcUnavailable, match=NOT_AN_RPC):
            await sender.send(tick)
    assert not relay.sent
    spoil(relay, "getLatestBlockhash", ("value", "blockhash"), "0!", times=1)
    assert await sender.send(tick)


async def test_history(relay, owner):
    run = await Run.find(relay.connection, (await new_run(owner)).run_id)
    pool = await OpenPool.create(owner)
    await pool.depositor("1")
    seen = await read_pool(relay.connection, pool.index)
    for damage in BAD_HISTORY:
        spoil(relay, *damage)
        with pytest.raises(RpcUnavailable, match=NOT_AN_RPC):
            await anext(history.witnesses(run))
        assert NOT_AN_RPC in (await rank(seen, 10)).gap


async def test_a_token_supply(relay, owner):
    faucet = await Faucet.open(relay.connection, "supply")
    spoil(relay, "getTokenSupply", ("value", "amount"), "much")
    with pytest.raises(RpcUnavailable, match=NOT_AN_RPC):
        await faucet.give(owner.payer.pubkey(), 1)


async def test_a_status_is_never_guessed(relay, owner):
    signature = await owner.send([(await new_run(owner)).tick(owner.payer.pubkey())])
    for path, value in [
        (("value",), []),
        (("value",), [None, None]),
        (("value", 0), {"slot": 1, "confirmationStatus": "finalized"}),
        (("value", 0, "err"), False),
        (("value", 0, "err"), ""),
        (("value", 0, "slot"), -1),
        (("context", "slot"), "9"),
    ]:
        spoil(relay, "getSignatureStatuses", path, value)
        with pytest.raises(RpcUnavailable):
            await read_status(relay.connection, signature)
    spoil(relay, "getSignatureStatuses", ("value", 0, "confirmationStatus"), "processed")
    assert not (await read_status(relay.connection, signature))[1].confirmed


@pytest.mark.parametrize("value", [None, True, -1, 2**64, 1.5, "7", {}, [7], [{"pubkey": "0!"}]], ids=str)
async def test_numbers_hashes_and_accounts(relay, value):
    connection, address = relay.connection, Pubkey.default()
    for method, reply, call in [
        ("getBalance", {"context": {"slot": 1}, "value": value}, lambda: connection.balance(address)),
        ("getMinimumBalanceForRentExemption", value, lambda: connection.rent(0)),
        ("getGenesisHash", value, connection.genesis_hash),
        ("getProgramAccounts", value, lambda: list_pools(connection)),
        ("getAccountInfo", value, lambda: connection.read(address)),
    ]:
        relay.tamper = {method: [result(reply)] * 3}
        with pytest.raises(RpcUnavailable):
            await call()
