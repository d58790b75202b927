"""What can go wrong between us and the chain."""

from typing import Any

from chain_client.errors import UserError


class RpcUnavailable(UserError):
    """The RPC gave no usable answer. Trying again later may work."""


class RpcRefusal(RpcUnavailable):
    """The RPC answered with a JSON-RPC error."""

    def __init__(self, cause: str, code: int | None, data: Any) -> None:
        super().__init__(f"{cause}; check --rpc, or try again later")
        self.cause = cause
        self.code = code
        self.data = data


class ProgramError(UserError):
    """A program rejected the transaction. `name` and `code` are None when it aborted."""

    def __init__(self, message: str, name: str | None = None, code: int | None = None) -> None:
        super().__init__(message)
        self.name = name
        self.code = code


class InsufficientFunds(UserError):
    """The payer has too little SOL."""


class TransactionExpired(UserError):
    """The transaction did not land and never will, so it is safe to send a new one."""


class RunNotFound(UserError):
    """No run has this id, or it was closed."""
