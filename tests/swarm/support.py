"""Real peers on loopback."""

from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from types import SimpleNamespace

from solders.keypair import Keypair

from chain_client.swarm.peers import PeerConfig, Peers
from chain_client.swarm.transport import Binding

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
async def listening(answer=echo, *, identity=None, allows=lambda key: True, given=None, run=RUN):
    """With `given` addresses it finds nobody through the local folder."""
    network = PeerConfig(LOOPBACK, use_local_folder=given is None, given=given or {})
    peers = Peers(identity or Keypair(), run, network)
    async with peers.listening(SimpleNamespace(allows=allows, answer=answer)) as record:
        yield Listener(peers, peers.key, record.addresses[0])


@asynccontextmanager
async def crowd():
    """Yields a function like `listening`, whose peers stay until the block ends."""
    async with AsyncExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_async_context(listening(*arguments, **options))
