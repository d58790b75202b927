"""Requests over iroh's QUIC: a stream for each, on a connection that either side may have opened."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import iroh

from chain_client.errors import UserError
from chain_client.protocol.version import CLIENT_VERSION
from chain_client.swarm.iroh_patches import patch_binding
from chain_client.swarm.transport import Binding, PeerError, PeerUnreachable, Service

ALPN = CLIENT_VERSION.encode()
CONNECT_SECONDS = 5.0
STALL_SECONDS = 15.0  # allowed for a transfer to begin
SLOWEST_RATE = 32 * 1024  # bytes a second that it must average after that
STREAMS_PER_CONNECTION = 16
REQUESTS_PER_SECOND = 200  # on one connection; a second's worth may come at once
_HANDSHAKES = 64
_BLOCK = 1 << 20
_SIMULTANEOUS_SECONDS = 2.0  # two connections this close in time are both sides dialling at once
_FAILURES = (iroh.IrohError, TimeoutError)


class IrohTransport:
    def __init__(self, endpoint: iroh.Endpoint, service: Service) -> None:
        self._endpoint, self._service = endpoint, service
        self._connections: dict[
            bytes, dict[iroh.Connection, float]
        ] = {}  # oldest first, with their start time
        self._dialling: defaultdict[bytes, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._listeners: set[asyncio.Task[None]] = set()
        self._answers: set[asyncio.Task[None]] = set()
        self._handshakes: set[asyncio.Task[None]] = set()

    @classmethod
    @asynccontextmanager
    async def open(cls, seed: bytes, binding: Binding, service: Service) -> AsyncIterator["IrohTransport"]:
        patch_binding()
        transport = cls(await _bind(seed, binding), service)
        _spawn(transport._listeners, transport._accept())
        try:
            yield transport
        finally:
            await transport._close()

    @property
    def addresses(self) -> Sequence[str]:
        return self._endpoint.addr().direct_addresses() or self._endpoint.bound_sockets()

    @property
    def connected(self) -> Sequence[bytes]:
        return list(self._connections)

    async def request(self, peer: bytes, addresses: Sequence[str], message: bytes, reply_limit: int) -> bytes:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                connection = await self._connect(peer, addresses)
        except _FAILURES as error:
            raise PeerUnreachable("is unreachable") from error
        heard = connection.stats().udp_rx_datagrams
        try:
            async with asyncio.timeout(STALL_SECONDS):
                stream = await connection.open_bi()
            await _write(stream.send(), message)
            return await _read(stream.recv(), reply_limit)
        except _FAILURES as error:
            if connection.stats().udp_rx_datagrams == heard:  # its process is gone: dial afresh next time
                connection.close(0, b"")
            raise PeerError("did not answer") from error

    async def _connect(self, peer: bytes, addresses: Sequence[str]) -> iroh.Connection:
        async with self._dialling[peer]:
            for connection in reversed(self._connections.get(peer, {})):
                if connection.close_reason() is None:
                    return connection
            address = iroh.EndpointAddr(iroh.EndpointId.from_bytes(peer), None, list(addresses))
            connection = await self._endpoint.connect(address, ALPN)
            self._adopt(peer, connection)
            return connection

    async def _accept(self) -> None:
        while incoming := await self._endpoint.accept_next():
            if len(self._handshakes) < _HANDSHAKES:
                _spawn(self._handshakes, self._handshake(incoming))
            else:
                with suppress(*_FAILURES):
                    await incoming.refuse()

    async def _handshake(self, incoming: iroh.Incoming) -> None:
        with suppress(*_FAILURES):
            async with asyncio.timeout(CONNECT_SECONDS):
                connection = await (await incoming.accept()).connect()
            peer = connection.remote_id().to_bytes()
            if self._service.allows(peer):
                self._adopt(peer, connection)
            else:
                connection.close(1, b"not on the roster")

    def _adopt(self, peer: bytes, connection: iroh.Connection) -> None:
        connection.set_max_concurrent_bi_streams(STREAMS_PER_CONNECTION)
        connection.set_max_concurrent_uni_streams(0)
        now, known = asyncio.get_running_loop().time(), self._connections.setdefault(peer, {})
        # A peer that dials again has restarted or lost us, and requests on its old connection would hang.
        for place, (older, began) in enumerate(reversed(known.items())):
            if place > 0 or now - began > _SIMULTANEOUS_SECONDS:
                older.close(0, b"replaced")
        known[connection] = now
        _spawn(self._listeners, self._listen(peer, connection))

    async def _listen(self, peer: bytes, connection: iroh.Connection) -> None:
        slots, loop, paid_until = asyncio.Semaphore(STREAMS_PER_CONNECTION), asyncio.get_running_loop(), 0.0
        try:
            with suppress(iroh.IrohError):
                while await slots.acquire():
                    answer = _spawn(self._answers, self._answer(peer, await connection.accept_bi()))
                    answer.add_done_callback(lambda _: slots.release())
                    paid_until = max(paid_until, loop.time() - 1) + 1 / REQUESTS_PER_SECOND
                    await asyncio.sleep(paid_until - loop.time())
        finally:
            del self._connections[peer][connection]
            if not self._connections[peer]:
                del self._connections[peer]

    async def _answer(self, peer: bytes, stream: iroh.BiStream) -> None:
        reply = stream.send()
        try:
            request = await _read(stream.recv(), self._service.request_limit)
            if not self._service.allows(peer):
                raise PeerError("has left the roster")
            await _write(reply, await self._service.answer(peer, request))
            async with asyncio.timeout(STALL_SECONDS):
                await reply.stopped()  # until it is acknowledged, so that closing cannot lose it
        except (PeerError, *_FAILURES):
            with suppress(iroh.IrohError):
                await reply.reset(1)

    async def _close(self) -> None:
        if self._answers:
            await asyncio.wait(self._answers, timeout=0.3)
        for known in self._connections.values():
            for connection in known:
                connection.close(0, b"")
        tasks = [*self._listeners, *self._answers, *self._handshakes]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        with suppress(*_FAILURES):
            await asyncio.wait_for(self._endpoint.close(), 1)


def _spawn(owner: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    owner.add(task)
    task.add_done_callback(owner.discard)
    return task


async def _bind(seed: bytes, binding: Binding) -> iroh.Endpoint:
    builder = iroh.EndpointBuilder()  # type: ignore[no-untyped-call]
    if binding.lookup:
        builder.apply_n0()
    else:
        builder.apply_minimal()
    builder.relay_mode(iroh.RelayMode.default_mode() if binding.relays else iroh.RelayMode.disabled())
    builder.secret_key(seed)
    builder.alpns([ALPN])
    try:
        # An address replaces the wildcard of its own family only.
        builder.bind_addr(binding.ipv4)
        builder.bind_addr(binding.ipv6)
        return await builder.bind()
    except iroh.IrohError as error:
        raise UserError(
            f"cannot listen for peers on {binding.ipv4} ({error.message()}): choose another --bind-p2p-port"
        ) from None


async def _write(stream: iroh.SendStream, data: bytes) -> None:
    async with asyncio.timeout(STALL_SECONDS + len(data) / SLOWEST_RATE):
        for start in range(0, len(data), _BLOCK):
            await stream.write_all(data[start : start + _BLOCK])
        await stream.finish()


async def _read(stream: iroh.RecvStream, limit: int) -> bytes:
    blocks, size, loop = [], 0, asyncio.get_running_loop()
    began = loop.time()
    async with asyncio.timeout(STALL_SECONDS) as timeout:
        while block := await stream.read(min(_BLOCK, limit + 1 - size)):
            blocks.append(block)
            size += len(block)
            if size > limit:
                raise PeerError(f"sent more than {limit} bytes")
            timeout.reschedule(min(loop.time(), began + size / SLOWEST_RATE) + STALL_SECONDS)
    return b"".join(blocks)
