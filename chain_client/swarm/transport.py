"""All that the swarm needs from a network: authenticated requests between keys."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol


class PeerError(Exception):
    """A peer is out of reach, lacks what we asked for, or broke the protocol. It is never our fault."""


class PeerUnreachable(PeerError):
    """No connection could be made."""


@dataclass(frozen=True)
class Service:
    """What a transport offers to callers."""

    admits: Callable[[bytes], bool]  # by key
    answer: Callable[[bytes, bytes], Awaitable[bytes]]  # from the caller's key and request
    request_limit: int


class Transport(Protocol):
    @property
    def addresses(self) -> Sequence[str]:
        """Where we listen, as HOST:PORT."""

    @property
    def connected(self) -> Sequence[bytes]:
        """The keys of the peers that we have a connection to."""

    async def request(self, peer: bytes, addresses: Sequence[str], message: bytes, reply_limit: int) -> bytes:
        """Raises `PeerError` unless `peer` answers in time, with at most `reply_limit` bytes."""
