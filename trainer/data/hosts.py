"""Connecting to a host that an untrusted run names, but never to a private address (SSRF protection)."""

import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import TypeVar

from trainer.errors import TrainerError

T = TypeVar("T")

_IPV6_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_IETF_ASSIGNMENTS = ip_network("192.0.0.0/24")  # older Pythons treat most of it as public


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and address not in _IETF_ASSIGNMENTS
    if address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    if embedded := address.ipv4_mapped or address.sixtofour:
        return is_public(embedded)
    return address.is_global and address in _IPV6_UNICAST


@dataclass(frozen=True)
class Hosts:
    """The hosts that may be contacted: all public ones, and the private ones that the operator allows."""

    all_private: bool = False
    allowed: tuple[str, ...] = ()  # names or addresses

    def permits(self, host: str, address: str) -> bool:
        named = {_canonical(host), _canonical(address)} & set(map(_canonical, self.allowed))
        return self.all_private or bool(named) or is_public(ip_address(address))

    def connect(self, host: str, port: int, connect_to: Callable[[str], T]) -> T:
        """Connects to the addresses that were checked, since a second DNS lookup could give others."""
        *others, last = self._resolve(host, port)
        for address in others:
            with suppress(OSError):
                return connect_to(address)
        return connect_to(last)

    def _resolve(self, host: str, port: int) -> list[str]:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except UnicodeError:
            raise TrainerError(f"{host[:80]!r} is not a host name: check the run's data location") from None
        addresses = [str(address) for *_, (address, *_) in found]
        for address in addresses:
            if not self.permits(host, address):
                raise TrainerError(
                    f"the run's data is on {host!r}, whose address {address} is private, and a public run "
                    f"may not use it: to allow it, pass --allow-host {address}"
                )
        return addresses


def _canonical(host: str) -> str:
    bare = host.strip().strip("[]").rstrip(".").lower()
    try:
        return str(ip_address(bare))
    except ValueError:
        return bare
