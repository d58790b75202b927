import pytest
from solders.keypair import Keypair

from chain_client.errors import UserError
from chain_client.swarm.identity import derive_identity, given_identity
from tests import conformance

SEED = bytes(range(32))


def test_the_default_key_is_upstreams():
    for case in conformance.load("training/messages.json")["identities"]:
        identity = derive_identity(case["run_id"], Keypair.from_seed(bytes.fromhex(case["wallet_seed"])))
        assert bytes(identity).hex() == case["p2p_secret"] + case["p2p_public"]


def test_a_key_is_given_by_file_or_in_hex(tmp_path):
    (tmp_path / "key").write_bytes(SEED)
    assert given_identity(tmp_path / "key", None) == given_identity(None, f' "{SEED.hex().upper()}"\r\n')
    assert given_identity(tmp_path / "key", None) == Keypair.from_seed(SEED)
    assert given_identity(None, "") is None


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        (SEED, SEED.hex(), "keep one"),
        (SEED + b"\n", None, "exactly 32"),
        (None, SEED.hex()[:-2], "64 hex digits"),
        (None, SEED.hex()[:-1] + "g", "64 hex digits"),
    ],
)
def test_a_bad_key_is_refused_and_not_repeated(tmp_path, file, text, complaint):
    (tmp_path / "key").write_bytes(file or b"")
    with pytest.raises(UserError, match=complaint) as refusal:
        given_identity(file and tmp_path / "key", text)
    assert SEED.hex()[:16] not in str(refusal.value)
