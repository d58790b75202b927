"""Typed requests to the other clients of a run."""

import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from solders.keypair import Keypair

from chain_client.swarm.addresses import AddressBook, local_folder
from chain_client.swarm.iroh_transport import Binding, IrohTransport
from chain_client.swarm.messages import (
    ADDRESSES,
    MAX_MESSAGE,
    REQUEST,
    AddressRecord,
    GetAddresses,
    MessageSigner,
    Request,
)
from chain_client.swarm.transport import PeerError, PeerUnreachable, Service, Transport

_SECONDS_BETWEEN_ADDRESS_REQUESTS = 1.0


@dataclass(frozen=True)
class PeerConfig:
    """How to listen, and how to find the others."""

    binding: Binding
    use_local_folder: bool
    given: Mapping[bytes, str] = field(default_factory=dict)  # addresses by peer key


def retry_pauses(longest: float = 2.0) -> Iterator[float]:
    pause = 0.02
    while True:
        yield pause
        pause = min(2 * pause, longest)


class Peers:
    """`admits` says which peer keys are served, and `answer` replies to their requests."""

    def __init__(
        self,
        identity: Keypair,
        run: bytes,
        network: PeerConfig,
        admits: Callable[[bytes], bool],
        answer: Callable[[bytes, Request], Awaitable[bytes]],
    ) -> None:
        self.key = bytes(identity.pubkey())
        self.notary = MessageSigner(identity, run)
        self._seed, self._binding, self._admits, self._answer = (
            bytes(identity)[:32],
            network.binding,
            admits,
            answer,
        )
        folder = local_folder() if network.use_local_folder else None
        self._book = AddressBook(self.notary, run, network.given, folder)
        self._addresses_asked = 0.0
        self._transport: Transport

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[AddressRecord]:
        service = Service(self._admits, self._serve, MAX_MESSAGE)
        async with IrohTransport.open(self._seed, self._binding, service) as self._transport:
            with self._book.publishing(self.key, self._transport.addresses) as record:
                yield record

    @property
    def connected(self) -> frozenset[bytes]:
        return frozenset(self._transport.connected)

    async def ask(self, peer: bytes, request: Request, reply_limit: int = MAX_MESSAGE) -> bytes:
        """Raises `PeerError` if no reply comes. The reply is the peer's to choose, so check it."""
        if peer == self.key:  # the chain lets anyone register our key as theirs
            raise PeerError("has our own key")
        try:
            return await self._request(peer, request, reply_limit)
        except PeerError:
            if peer not in self._transport.connected:
                await self._trade_addresses()
            raise

    async def can_reach(self, peer: bytes) -> bool:
        """True even if it then turns us away, as it does any key that is not on the roster."""
        try:
            await self._request(peer, GetAddresses(self._book.records[self.key]), MAX_MESSAGE)
        except PeerError as error:
            return not isinstance(error, PeerUnreachable)
        return True

    async def _request(self, peer: bytes, request: Request, reply_limit: int) -> bytes:
        addresses = [] if peer in self._transport.connected else self._book.find(peer)
        return await self._transport.request(peer, addresses, REQUEST.encode(request), reply_limit)

    async def _trade_addresses(self) -> None:
        connected, now = self._transport.connected, time.monotonic()
        if not connected or now - self._addresses_asked < _SECONDS_BETWEEN_ADDRESS_REQUESTS:
            return
        self._addresses_asked = now
        with suppress(PeerError):
            request = GetAddresses(self._book.records[self.key])
            for record in ADDRESSES.decode(
                await self._request(random.choice(connected), request, MAX_MESSAGE)
            ):
                self._learn(record)

    async def _serve(self, peer: bytes, message: bytes) -> bytes:
        request = REQUEST.decode(message)
        if not isinstance(request, GetAddresses):
            return await self._answer(peer, request)
        self._learn(request.mine)
        return ADDRESSES.encode(tuple(r for r in self._book.records.values() if self._admits(r.peer)))

    def _learn(self, record: AddressRecord) -> None:
        if self._admits(record.peer):
            self._book.learn(record)
