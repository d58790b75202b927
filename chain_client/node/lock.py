"""Two clients with one wallet would publish rival results, and clear away each other's saves."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

from solders.pubkey import Pubkey

from chain_client.errors import UserError
from chain_client.swarm.addresses import local_folder


@contextmanager
def only_client(run: Pubkey, wallet: Pubkey) -> Iterator[None]:
    """On this machine. The system lifts the lock however the process ends."""
    path = local_folder() / f"{run}-{wallet}.lock"
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another client on this machine is in this run with the wallet {wallet}; stop it, or "
                "give this one its own wallet with `chain-client keygen` and -w"
            ) from None
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
