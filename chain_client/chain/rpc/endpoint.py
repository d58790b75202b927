"""Where the RPC is, in a form that is safe to print."""

import ipaddress
from dataclasses import dataclass
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from chain_client.errors import UserError

_CLUSTERS = {
    "localhost": "http://127.0.0.1:8899",
    "devnet": "https://api.devnet.solana.com",
    "testnet": "https://api.testnet.solana.com",
    "mainnet-beta": "https://api.mainnet-beta.solana.com",
}
MONIKERS = {**_CLUSTERS, **{name[0]: url for name, url in _CLUSTERS.items()}}
MONIKERS |= {"mainnet": _CLUSTERS["mainnet-beta"], "localnet": _CLUSTERS["localhost"]}

# Shorter parts of a URL, such as "v2", are no secret and would blank out ordinary words.
_SHORTEST_SECRET = 6


@dataclass(frozen=True, repr=False)
class Endpoint:
    """The two URLs may hold an API key. Print the endpoint itself, which shows only scheme, host and port."""

    http_url: str
    ws_url: str

    @classmethod
    def parse(cls, rpc: str, ws_rpc: str | None = None, suffix: str = "") -> "Endpoint":
        """`suffix` tells which pair of flags the URLs came from, as in "-2"."""
        rpc, ws_rpc = unquoted(rpc), unquoted(ws_rpc or "")
        rpc = MONIKERS.get(rpc.lower(), rpc)
        http = _split(rpc, ("http", "https"))
        if http is None:
            raise UserError(
                f"--rpc{suffix} is not an HTTP URL; give one such as http://127.0.0.1:8899, "
                f"or one of {', '.join(_CLUSTERS)}"
            )
        ws = _split(ws_rpc, ("ws", "wss")) if ws_rpc else _default_websocket(http)
        if ws is None:
            raise UserError(f"--ws-rpc{suffix} is not a WebSocket URL; give one such as ws://127.0.0.1:8900")
        return cls(http.geturl(), ws.geturl())

    @property
    def is_loopback(self) -> bool:
        return is_loopback_host(urlsplit(self.http_url).hostname or "")

    def redact(self, text: str) -> str:
        """`text`, which a server or a library wrote, without any part of the URLs that could be a key."""
        secrets = {part for url in (self.http_url, self.ws_url) for part in _private_parts(urlsplit(url))}
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "...")
        return text

    def __repr__(self) -> str:
        url = urlsplit(self.http_url)
        hidden = "/..." if any(_private_parts(url)) else ""
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{hidden}"


def is_loopback_host(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def unquoted(text: str) -> str:
    """Without the blanks and double quotes that Docker leaves on a value from an env file."""
    return text.strip().strip('"')


def _split(text: str, schemes: tuple[str, str]) -> SplitResult | None:
    try:
        url = urlsplit(text)
        usable = url.scheme in schemes and url.hostname and url.hostname.encode("idna") and url.port != 0
    except ValueError:
        return None
    return url._replace(fragment="") if usable and text.isprintable() and " " not in text else None


def _default_websocket(http: SplitResult) -> SplitResult:
    """Solana's convention: the next port up when one is named, and otherwise the same address."""
    netloc = http.netloc
    if http.port not in (None, 80, 443, 65535):
        netloc = f"{netloc.rpartition(':')[0]}:{(http.port or 0) + 1}"
    return http._replace(scheme=http.scheme.replace("http", "ws"), netloc=netloc)


def _private_parts(url: SplitResult) -> list[str]:
    values = [value or name for name, value in parse_qsl(url.query, keep_blank_values=True)]
    raw = [url.username or "", url.password or "", url.query, *url.query.split("&"), *url.path.split("/")]
    return [*raw, *map(unquote, raw), *values]
