"""All that the swarm needs from a network: authenticated requests between keys."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol


class PeerError(Exception):
    """A peer is unreachable, lacks what we asked for, or broke the protocol."""


class PeerUnreachable(PeerError):
    """No connection could be made."""


@dataclass(frozen=True)
class Service:
    """How a transport answers incoming requests."""

    allows: Callable[[bytes], bool]  # by key
    answer: Callable[[bytes, bytes], Awaitable[bytes]]  # from the caller's key and request
    request_limit: int


@dataclass(frozen=True)
class Binding:
    ipv4: str  # HOST:PORT
    ipv6: str
    relays: bool
    lookup: bool  # publish and resolve addresses through n0's public service


class Transport(Protocol):
    @property
    def addresses(self) -> Sequence[str]:
        """Where we listen, as HOST:PORT."""

    @property
    def connected(self) -> Sequence[bytes]:
        """The keys of the peers that we have a connection to."""

    async def request(self, peer: bytes, addresses: Sequence[str], message: bytes, reply_limit: int) -> bytes:
        """Raises `PeerError` unless `peer` answers in time, with at most `reply_limit` bytes."""


OpenTransport = Callable[
    [bytes, Binding, Service], AbstractAsyncContextManager[Transport]
]  # from a key's seed
