"""The flags that say how a client meets its peers."""

import socket
from collections.abc import Sequence
from enum import StrEnum
from fnmatch import fnmatch
from typing import TYPE_CHECKING, Annotated

import typer

from chain_client.cli.output import warn
from chain_client.errors import UserError

if TYPE_CHECKING:
    from chain_client.swarm.peers import Network


class Relay(StrEnum):
    psyche = "psyche"
    n0 = "n0"
    disabled = "disabled"


class Discovery(StrEnum):
    n0 = "n0"
    local = "local"


_PANEL = "Peers"
BindPort = Annotated[
    int,
    typer.Option(
        envvar="BIND_P2P_PORT", min=0, max=65535, rich_help_panel=_PANEL, help="UDP port; 0 is any."
    ),
]
BindInterface = Annotated[
    str | None,
    typer.Option(envvar="BIND_P2P_INTERFACE", rich_help_panel=_PANEL, help="Listen on this interface alone."),
]
RelayChoice = Annotated[
    Relay | None,
    typer.Option(
        envvar="IROH_RELAY",
        case_sensitive=False,
        rich_help_panel=_PANEL,
        help="Relays, for peers behind NAT. n0, unless the RPC is on loopback.",
    ),
]
DiscoveryChoice = Annotated[
    Discovery | None,
    typer.Option(
        envvar="IROH_DISCOVERY",
        case_sensitive=False,
        rich_help_panel=_PANEL,
        help="Where addresses are looked up. n0, unless the RPC is on loopback.",
    ),
]
GivenPeers = Annotated[
    list[str] | None,
    typer.Option(
        "--peer", metavar="ID@HOST:PORT", rich_help_panel=_PANEL, help="A peer's address. Repeatable."
    ),
]


def choose_network(
    local_chain: bool,
    port: int,
    interface: str | None,
    relay: Relay | None,
    discovery: Discovery | None,
    peers: Sequence[str],
) -> "Network":
    """With a loopback RPC, nothing leaves this machine unless a flag asks for it."""
    from chain_client.swarm.addresses import parse_peer
    from chain_client.swarm.iroh_transport import Binding
    from chain_client.swarm.peers import Network

    if relay is Relay.psyche:
        warn("Psyche's own relays run another version of iroh, so n0's are used")
    relays = not local_chain if relay is None else relay is not Relay.disabled
    lookup = not local_chain if discovery is None else discovery is Discovery.n0
    given = dict(map(parse_peer, peers))
    reaches_out = relays or lookup or any(not a.startswith(("127.", "[::1]")) for a in given.values())
    if interface:
        ipv4, ipv6 = _address_of(interface), "[::1]"
    else:
        ipv4, ipv6 = ("0.0.0.0", "[::]") if reaches_out or not local_chain else ("127.0.0.1", "[::1]")
    return Network(Binding(f"{ipv4}:{port}", f"{ipv6}:0", relays, lookup), not lookup, given)


def _address_of(interface: str) -> str:
    import psutil

    interfaces = psutil.net_if_addrs()
    for name, addresses in interfaces.items():
        for address in addresses:
            if fnmatch(name, interface) and address.family == socket.AF_INET:
                return address.address
    raise UserError(f"no interface {interface!r} has an IPv4 address; choose from {', '.join(interfaces)}")
