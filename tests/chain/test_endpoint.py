import pytest

from chain_client.chain.rpc.endpoint import Endpoint
from chain_client.errors import UserError


@pytest.mark.parametrize(
    ("rpc", "http", "ws", "loopback"),
    [
        ("localhost", "http://127.0.0.1:8899", "ws://127.0.0.1:8900", True),
        ("Devnet", "https://api.devnet.solana.com", "wss://api.devnet.solana.com", False),
        ("m", "https://api.mainnet-beta.solana.com", "wss://api.mainnet-beta.solana.com", False),
        (' "http://localhost:9000" ', "http://localhost:9000", "ws://localhost:9001", True),
        ("http://[::1]:9000/", "http://[::1]:9000/", "ws://[::1]:9001/", True),
        (
            "https://rpc.example:443/k?a=b",
            "https://rpc.example:443/k?a=b",
            "wss://rpc.example:443/k?a=b",
            False,
        ),
        ("http://127.0.0.1.example", "http://127.0.0.1.example", "ws://127.0.0.1.example", False),
        ("http://localhost@rpc.example", "http://localhost@rpc.example", "ws://localhost@rpc.example", False),
    ],
)
def test_parse(rpc, http, ws, loopback):
    endpoint = Endpoint.parse(rpc)
    assert (endpoint.http_url, endpoint.ws_url, endpoint.is_loopback) == (http, ws, loopback)


def test_a_given_websocket_wins_unless_it_is_empty():
    assert Endpoint.parse("devnet", '"wss://other.example"').ws_url == "wss://other.example"
    assert Endpoint.parse("localhost", '""').ws_url == "ws://127.0.0.1:8900"


@pytest.mark.parametrize("form", ["rpc.example/?api-key=%s", "rpc.example/v2/%s", "me:%s@rpc.example"])
def test_a_key_is_never_shown(form):
    url = "https://" + form % "hunter2-key"
    endpoint = Endpoint.parse(url)
    assert str(endpoint) == repr(endpoint) == "https://rpc.example/..."
    assert "hunter2" not in endpoint.redact(f"bad key hunter2-key in {url}")


@pytest.mark.parametrize(
    "urls",
    [
        ("",),
        ("rpc.example/hunter2",),
        ("wss://rpc.example/hunter2",),
        ("http://rpc.example:hunter2",),
        ("http://[hunter2",),
        ("http://a..b/hunter2",),
        ("http://rpc.example/hunter2\x1b",),
        ("devnet", "https://rpc.example/hunter2"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(urls):
    with pytest.raises(UserError, match="--ws-rpc" if len(urls) == 2 else "--rpc") as caught:
        Endpoint.parse(*urls)
    assert "hunter2" not in str(caught.value)
