"""The peer key: a client's name on the network, and the signer of all it says there."""

from hashlib import sha256
from pathlib import Path

from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from solders.keypair import Keypair

from chain_client.errors import UserError

_SEED_SIZE = 32


def derive_identity(run_id: str, wallet: Keypair) -> Keypair:
    """Upstream's derivation: the same on every machine, and different in every run."""
    key = sha256(run_id.encode() + bytes(wallet)[:_SEED_SIZE]).digest()
    return Keypair.from_seed(
        Cipher(ChaCha20(key, bytes(16)), mode=None).encryptor().update(bytes(_SEED_SIZE))
    )


def given_identity(path: Path | None, hex_seed: str | None) -> Keypair | None:
    """The key that the user chose, by file or by environment, if they chose one."""
    if path and hex_seed:
        raise UserError("both --identity-secret-key-path and RAW_IDENTITY_SECRET_KEY are set: keep one")
    if path:
        try:
            with path.open("rb") as file:
                seed = file.read(_SEED_SIZE + 1)
        except OSError as error:
            raise UserError(f"cannot read the peer key {path}: {error.strerror}; check its path") from None
        if len(seed) != _SEED_SIZE:
            raise UserError(f"{path} is not a peer key: give a file of exactly 32 raw bytes, or none")
        return Keypair.from_seed(seed)
    if hex_seed:
        try:
            return Keypair.from_seed(bytes.fromhex(hex_seed.strip().strip('"')))
        except ValueError:
            raise UserError("RAW_IDENTITY_SECRET_KEY is not a peer key: give 64 hex digits") from None
    return None
