"""Real peers on loopback."""

from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from solders.keypair import Keypair

from chain_client.swarm.iroh_transport import Binding
from chain_client.swarm.peers import PeerConfig, Peers

RUN = bytes(range(32))
LOOPBACK = Binding("127.0.0.1:0", "[::1]:0", relays=False, lookup=False)


async def echo(peer, request):
    return peer + repr(request).encode()


@dataclass
class Listener:
    peers: Peers
    key: bytes
    address: str


@asynccontextmanager
async def listening(answer=echo, *, identity=None, admits=lambda key: True, given=None, run=RUN):
    """With `given` addresses it finds nobody through the local folder."""
    network = PeerConfig(LOOPBACK, use_local_folder=given is None, given=given or {})
    peers = Peers(identity or Keypair(), run, network, admits, answer)
    async with peers.listening() as record:
        yield Listener(peers, peers.key, record.addresses[0])


@asynccontextmanager
async def crowd():
    """Yields a function like `listening`, whose peers stay until the block ends."""
    async with AsyncExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_async_context(listening(*arguments, **options))
