"""The links between clients and to the RPC: how long a message takes under the faults, and what is lost."""

import asyncio
from contextlib import asynccontextmanager
from contextvars import copy_context

from chain_client.concurrency import now
from chain_client.swarm.iroh_transport import CONNECT_SECONDS, STALL_SECONDS
from chain_client.swarm.transport import PeerError, PeerUnreachable
from tests.simulation.schedule import ROUND_SECONDS, FaultKind

_LOSS = 0.3


class Network:
    def __init__(self, faults, source):
        self.faults, self.source = list(faults), source
        self.listeners = {}  # transports, by peer key

    def suffers(self, kind, client):
        return any(f.kind is kind and client in f.clients and f.start <= now() < f.end for f in self.faults)

    def between(self, one, other):
        """The seconds that a message takes, and whether it arrives."""
        moment, is_bad = now(), False
        for fault in self.faults:
            if fault.start <= moment < fault.end:
                sides = one in fault.clients, other in fault.clients
                if fault.kind is FaultKind.PARTITION and sides[0] != sides[1]:
                    return 0.0, False
                is_bad |= fault.kind is FaultKind.BAD_LINKS and any(sides)
        seconds, arrives = self._trip(is_bad, ROUND_SECONDS, _LOSS / 2)
        return seconds / 2, arrives

    def to_rpc(self, client):
        if self.suffers(FaultKind.RPC_OUTAGE, client):
            return 1.0, False
        return self._trip(self.suffers(FaultKind.BAD_RPC, client), 2 * ROUND_SECONDS, _LOSS)

    def witness_delay(self, client):
        is_late = self.suffers(FaultKind.LATE_WITNESS, client) and self.source.random() < 0.7
        return self.source.uniform(1, 2) * ROUND_SECONDS if is_late else 0

    def work_time(self, client, seconds):
        return seconds * self.source.uniform(0.5, 10 if self.suffers(FaultKind.SLOW, client) else 1.5)

    def _trip(self, is_bad, longest, loss):
        if not is_bad:
            return self.source.uniform(0.02, 0.2), True
        return longest * self.source.random() ** 2, self.source.random() > loss


class MemoryTransport:
    """Takes iroh's place, with its timeouts. `tamper` can rewrite what a dishonest client answers."""

    addresses = ()

    def __init__(self, network, client, key, tamper):
        self._network, self.client, self._key, self._tamper = network, client, key, tamper
        self._connected, self._answering = {}, {}

    @asynccontextmanager
    async def open(self, seed, binding, service):
        self._service, self._context = service, copy_context()
        self._network.listeners[self._key] = self
        try:
            yield self
        finally:
            del self._network.listeners[self._key]
            for task in self._answering:
                task.cancel()

    @property
    def connected(self):
        return [key for key, other in self._connected.items() if self._network.listeners.get(key) is other]

    async def request(self, peer, addresses, message, reply_limit):
        network, other = self._network, self._network.listeners.get(peer)
        seconds, arrives = network.between(self.client, other.client) if other else (0, False)
        await asyncio.sleep(seconds)
        if not arrives or network.listeners.get(peer) is not other:
            await self._time_out(peer, CONNECT_SECONDS)
            raise PeerUnreachable("is unreachable")

        answering = other._start_answering(self, message)
        await asyncio.wait([answering], timeout=STALL_SECONDS)
        seconds, arrives = network.between(other.client, self.client)
        if not arrives or not answering.done() or answering.cancelled():
            await self._time_out(peer, STALL_SECONDS if answering.done() else 0)
            raise PeerError("did not answer")
        await asyncio.sleep(seconds)
        if (reply := answering.result()) is None or len(reply) > reply_limit:
            raise PeerError("did not answer")
        return reply

    async def _time_out(self, peer, longest):
        self._connected.pop(peer, None)
        await asyncio.sleep(self._network.source.uniform(0.1, 1) * longest)

    def _start_answering(self, asker, message):
        task = asyncio.create_task(self._answer(asker, message), context=self._context.copy())
        self._answering[task] = None
        task.add_done_callback(self._answering.pop)
        return task

    async def _answer(self, asker, message):
        """None for a refusal."""
        if not self._service.allows(asker._key) or len(message) > self._service.request_limit:
            return None
        self._connected[asker._key], asker._connected[self._key] = asker, self
        try:
            reply = await self._service.answer(asker._key, message)
        except PeerError:
            reply = None
        return self._tamper(asker.client, message, reply)
