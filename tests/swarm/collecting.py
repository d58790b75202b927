"""Trades requests while the garbage collector frees streams at the worst moment. A hang exits with 1."""

import asyncio
import faulthandler
import gc

import iroh

from chain_client.swarm.iroh_transport import Binding, IrohTransport
from chain_client.swarm.transport import Service

LOOPBACK = Binding("127.0.0.1:0", "[::1]:0", relays=False, lookup=False)


async def main():
    async def echo(_, request):
        return request

    def as_garbage(method):
        def in_a_cycle(self):
            stream = method(self)
            stream.itself = stream  # as in the traceback of a cancelled request
            return stream

        return in_a_cycle

    def collect_first(*arguments, **keywords):
        gc.collect()  # any allocation in iroh's wake-up may start one
        return wake(*arguments, **keywords)

    loop, service = asyncio.get_running_loop(), Service(lambda _: True, echo, 100)
    iroh.BiStream.send, iroh.BiStream.recv = map(as_garbage, (iroh.BiStream.send, iroh.BiStream.recv))
    async with (
        IrohTransport.open(bytes([1] * 32), LOOPBACK, service) as one,
        IrohTransport.open(bytes([2] * 32), LOOPBACK, service) as other,
    ):
        key = iroh.SecretKey.from_bytes(bytes([2] * 32)).public().to_bytes()
        wake, loop.call_soon_threadsafe = loop.call_soon_threadsafe, collect_first
        gc.freeze()  # so that a collection is quick
        for _ in range(50):
            assert await one.request(key, other.addresses, b"ping", 100) == b"ping"


faulthandler.dump_traceback_later(60, exit=True)
asyncio.run(main())
