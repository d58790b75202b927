"""solana-py against a `localnet` process. These hold on either back end."""

import asyncio

import pytest
from solana.rpc.async_api import AsyncClient
from solana.rpc.commitment import Confirmed
from solana.rpc.core import RPCException
from solana.rpc.websocket_api import connect
from solders import sysvar
from solders.clock import Clock
from solders.keypair import Keypair
from solders.message import MessageV0
from solders.pubkey import Pubkey
from solders.transaction import VersionedTransaction

from localnet.catalog import PROGRAM_IDS
from tests.localnet.support import SOL, pay


@pytest.fixture
async def client(network):
    async with AsyncClient(network.rpc_url, Confirmed) as client:
        yield client


async def funded(client):
    wallet = Keypair()
    await client.confirm_transaction((await client.request_airdrop(wallet.pubkey(), 10 * SOL)).value)
    return wallet


async def payment(client, payer, to, lamports):
    blockhash = (await client.get_latest_blockhash()).value.blockhash
    message = MessageV0.try_compile(payer.pubkey(), [pay(payer, to, lamports)], [], blockhash)
    return VersionedTransaction(message, [payer])


async def test_our_programs_are_deployed(client):
    addresses = [Pubkey.from_string(address) for address in PROGRAM_IDS.values()]
    assert all(account.executable for account in (await client.get_multiple_accounts(addresses)).value)


async def test_a_payment_is_simulated_sent_announced_confirmed_and_listed(network, client):
    payer, to = await funded(client), Keypair().pubkey()
    transaction = await payment(client, payer, to, SOL)
    assert (await client.simulate_transaction(transaction, sig_verify=True)).value.err is None
    assert (await client.get_fee_for_message(transaction.message)).value == 5000
    async with connect(network.ws_url) as websocket:
        await websocket.account_subscribe(to, Confirmed, "base64")
        await websocket.recv()
        signature = (await client.send_transaction(transaction)).value
        assert (await websocket.recv())[0].result.value.lamports == SOL
    await client.confirm_transaction(signature)
    assert [each.signature for each in (await client.get_signatures_for_address(to)).value] == [signature]
    found = await client.get_transaction(signature, "base64", max_supported_transaction_version=0)
    assert found.value.transaction.transaction == transaction


async def test_a_failure_raises_with_its_logs(client):
    transaction = await payment(client, await funded(client), Keypair().pubkey(), 20 * SOL)
    with pytest.raises(RPCException) as raised:
        await client.send_transaction(transaction)
    assert any("insufficient lamports" in line for line in raised.value.args[0].data.logs)


async def test_a_fast_clock_outruns_real_time_and_spares_blockhashes(start_network):
    network = start_network(speed=1000)
    if network.speed == 1:
        pytest.skip("a validator runs only in real time")
    async with AsyncClient(network.rpc_url, Confirmed) as client, connect(network.ws_url) as websocket:
        transaction = await payment(client, await funded(client), Keypair().pubkey(), SOL)
        await websocket.account_subscribe(sysvar.CLOCK, Confirmed, "base64")
        await websocket.recv()
        times = []
        async with asyncio.timeout(30):
            while not times or times[-1] - times[0] < 300:
                times.append(Clock.from_bytes((await websocket.recv())[0].result.value.data).unix_timestamp)
        assert times == sorted(times)
        await client.confirm_transaction((await client.send_transaction(transaction)).value)
