import numpy as np
from solders.instruction import Instruction
from solders.keypair import Keypair
from solders.pubkey import Pubkey

from chain_client.chain.rpc.connection import Connection
from chain_client.chain.rpc.endpoint import Endpoint
from chain_client.chain.tx.sender import Sender, airdrop
from localnet.network import serve

MEMO = Pubkey.from_string("MemoSq4gqABAXKb96qnH8TysNcWxMyWCqXgDLGmfcHr")


async def test_a_network_in_this_process_leaves_its_arithmetic_sound():
    payer, three = Keypair(), np.longdouble(3)
    async with (
        serve(port=0, backend="embedded") as network,
        Connection(Endpoint.parse(network.rpc_url)) as rpc,
    ):
        await airdrop(rpc, payer.pubkey(), 10**9)
        await Sender(rpc, payer).send([Instruction(MEMO, b"hello", [])])
        assert three * three == 9
