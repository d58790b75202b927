"""Which hosts are reached. Only this file's own servers are ever dialled; other addresses are only judged."""

import json
import socket
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.standins.server import Reply
from tests.web import Site, redirect
from tests.web import site as site
from trainer.data import web
from trainer.data.hosts import Hosts, is_public
from trainer.data.http import open_http, open_mix
from trainer.data.locations import Bucket
from trainer.data.mix import Source
from trainer.errors import TrainerError

PRIVATE = """
0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 127.9.9.9 169.254.1.1 172.16.0.1 172.31.255.255 192.0.0.192 192.168.1.1
198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fc00::1 fd00::1 fe80::1 fe80::1%eth0 fec0::1 ff0e::1
::ffff:127.0.0.1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1:: 2001::1
"""
PUBLIC = "8.8.8.8 172.32.0.1 100.128.0.1 2606:4700::1 ::ffff:8.8.8.8 64:ff9b::8.8.8.8"
BY_NAME = Hosts(allowed=("localhost",))  # so the same server is forbidden as 127.0.0.1


def opened(location, hosts):
    return open_http(Source(location, 2), 2, 256, hosts)


def by_name(url):
    return url.replace("127.0.0.1", "localhost")


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    """Whatever the resolver would say, localhost is the address that our servers are on."""
    asked, real = [], socket.getaddrinfo

    def lookup(host, port, *arguments, **keywords):
        asked.append(host)
        keywords["flags"] = socket.AI_NUMERICHOST
        return real("127.0.0.1" if host == "localhost" else host, port, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    return asked


@pytest.fixture
def forbidden():
    with Site() as other:
        yield other.add("a.ds", bytes(99))
        assert other.connections == 0


def test_addresses():
    assert [address for address in PRIVATE.split() if is_public(ip_address(address))] == []
    assert [address for address in PUBLIC.split() if not is_public(ip_address(address))] == []


def test_a_host_is_allowed_by_name_or_address_however_it_is_written():
    hosts = Hosts(allowed=(" NAS.example. ", "[FD00:0::1]", "10.0.0.7"))
    assert hosts.permits("nas.example", "10.0.0.1")
    assert hosts.permits("other.example", "fd00::1")
    assert hosts.permits("10.0.0.7", "10.0.0.7")
    assert hosts.permits("other.example", "8.8.8.8")
    assert not hosts.permits("nas.example.other.example", "10.0.0.1")
    assert Hosts(all_private=True).permits("other.example", "10.0.0.1")


@pytest.mark.parametrize(
    "host", ["localhost", "127.0.0.1", "127.1", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"]
)
def test_no_spelling_of_loopback_passes(forbidden, host):
    with pytest.raises(TrainerError, match="--allow-host"):
        opened(forbidden.replace("127.0.0.1", host), Hosts())


def test_a_redirect_is_checked_too(site, forbidden):
    data = opened(url := by_name(site.add("a.ds", bytes(99))), BY_NAME)
    site.meddle = lambda *_: redirect(forbidden)
    for action in (
        lambda: opened(url, BY_NAME),
        lambda: data.read(0, 0),
        lambda: open_mix(url, 2, 9, BY_NAME),
    ):
        with pytest.raises(TrainerError, match="--allow-host"):
            action()


def test_a_url_in_a_mix_or_a_listing_is_checked_too(site, forbidden, monkeypatch):
    source = {
        "location": {"SingleUrl": forbidden},
        "token_size_in_bytes": "TwoBytes",
        "shuffle": "DontShuffle",
    }
    mix = site.add("mix.json", json.dumps({"shuffle": "DontShuffle", "providers": [source]}).encode())
    with pytest.raises(TrainerError, match="--allow-host"):
        open_mix(by_name(mix), 2, 256, BY_NAME)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"localhost:{site.port}")
    listing = {"items": [{"name": "a.ds", "size": "99", "mediaLink": forbidden}]}
    site.meddle = lambda *_: Reply(200, listing)
    with pytest.raises(TrainerError, match="--allow-host"):
        opened(Bucket("bucket", ""), BY_NAME)
    assert len(site.requests) == 2


def test_the_address_that_was_checked_is_the_one_connected_to(site, lookups):
    opened(by_name(site.add("a.ds", bytes(99))), Hosts(allowed=("127.0.0.1",)))
    assert lookups == ["localhost", "127.0.0.1"]
    assert site.requests[0].headers["Host"] == f"localhost:{site.port}"


def test_all_of_a_names_addresses_must_pass_and_each_is_tried(monkeypatch):
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda *_, **__: [(0, (a, 1)) for a in ("8.8.8.8", "10.0.0.1")]
    )
    dialled = []

    def dial(address):
        dialled.append(address)
        if address == "8.8.8.8":
            raise ConnectionRefusedError

    with pytest.raises(TrainerError, match=r"--allow-host 10\.0\.0\.1"):
        Hosts().connect("both.example", 1, dial)
    assert dialled == []
    Hosts(allowed=("10.0.0.1",)).connect("both.example", 1, dial)
    assert dialled == ["8.8.8.8", "10.0.0.1"]


@pytest.fixture
def secure(tmp_path, monkeypatch):
    """A site with a certificate for localhost alone, which is trusted."""
    key, name, now = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=t"),
        datetime.now(UTC),
    )
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1)
    )
    certificate = certificate.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
    pem, file = serialization.Encoding.PEM, tmp_path / "site.pem"
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(secret + certificate.sign(key, hashes.SHA256()).public_bytes(pem))
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(file)
    monkeypatch.setenv("SSL_CERT_FILE", str(file))
    web._tls.cache_clear()
    with Site(context) as running:
        yield running
    web._tls.cache_clear()


def test_tls_is_checked_against_the_name_and_never_downgraded(site, secure):
    url, anywhere = secure.add("a.ds", bytes(range(99))), Hosts(all_private=True)
    assert open_http(Source(url, 2), 2, 1000, anywhere).read(0, 0).input_ids.tolist() == [[256, 770]]
    with pytest.raises(TrainerError, match="CERTIFICATE_VERIFY_FAILED"):
        opened(url.replace("localhost", "127.0.0.1"), anywhere)
    secure.meddle = lambda *_: redirect(site.add("a.ds", bytes(99)))
    with pytest.raises(TrainerError, match="https"):
        opened(url, anywhere)
    assert site.connections == 0
