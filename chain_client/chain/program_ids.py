"""Where the four programs are deployed, and reading the accounts that they keep."""

from typing import Any

from solders.account import Account
from solders.pubkey import Pubkey

from chain_client.errors import UserError
from chain_client.idl.program import DecodeError, Program, load

MAINNET_MINING_POOL = Pubkey.from_string("PsyMP8fXEEMo2C6C84s8eXuRUrvzQnZyquyjipDRohf")


class Programs:
    """Each is at Psyche's own address unless another is given."""

    def __init__(
        self,
        *,
        coordinator: Pubkey | None = None,
        authorizer: Pubkey | None = None,
        treasurer: Pubkey | None = None,
        mining_pool: Pubkey | None = None,
    ) -> None:
        self.coordinator = load("coordinator").at(coordinator)
        self.authorizer = load("authorizer").at(authorizer)
        self.treasurer = load("treasurer").at(treasurer)
        self._mining_pool = mining_pool

    def mining_pool(self, on_mainnet: bool) -> Program:
        return load("mining_pool").at(self._mining_pool or (MAINNET_MINING_POOL if on_mainnet else None))

    def find(self, address: Pubkey) -> Program | None:
        known = (self.coordinator, self.authorizer, self.treasurer, *map(self.mining_pool, (False, True)))
        return next((program for program in known if program.address == address), None)


def decode_owned(program: Program, kind: str, account: Account | None) -> Any:
    """The account's fields, or None unless the program keeps an account there."""
    # Anyone can send lamports to the address, which leaves an empty System account there.
    if account is None or account.owner != program.address:
        return None
    try:
        return program.decode_account(kind, account.data)
    except DecodeError as error:
        raise UserError(
            f"an account of {program.title} cannot be read: {error}; check --rpc and the program's id"
        ) from None
