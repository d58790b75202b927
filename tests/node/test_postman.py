import asyncio

from solders.keypair import Keypair
from solders.pubkey import Pubkey

from chain_client.chain.connection import Connection
from chain_client.chain.endpoint import Endpoint
from chain_client.chain.sender import Sender, airdrop
from chain_client.node import events, postman
from tests.chain.support import funded, new_run, until


async def test_a_client_whose_transactions_keep_failing_says_so_until_one_lands(network, monkeypatch):
    monkeypatch.setattr(postman, "_RETRY_SECONDS", 0.01)
    async with Connection(Endpoint.parse(network.rpc_url)) as connection:
        run, penniless, seen = await new_run(await funded(connection)), Keypair(), []
        sender = Sender(connection, penniless, routine=True)
        ticking = asyncio.create_task(postman.Postman(run, sender, Pubkey.default(), seen.append).tick())
        await until(lambda: len(seen) == 2)
        await airdrop(connection, penniless.pubkey(), 10**9)
        await ticking
    trouble, unhealthy, healthy = seen
    assert isinstance(trouble, events.Trouble)
    assert "SOL" in unhealthy.reason
    assert (unhealthy.healthy, healthy.healthy) == (False, True)
