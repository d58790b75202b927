"""A program's instructions, accounts and errors, encoded and decoded by anchorpy."""

import json
import re
from collections.abc import Mapping
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, cast

from construct import ConstructError
from solders.instruction import Instruction
from solders.pubkey import Pubkey

from chain_client.idl.document import Idl, defined, read
from chain_client.idl.legacy import to_legacy
from chain_client.idl.values import AnchorValues

if TYPE_CHECKING:
    from anchorpy.program.core import Program as AnchorProgram

_NEWER_ANCHOR_ERRORS = {
    3016: ("AccountReallocExceedsLimit", "an account can grow by at most 10,240 bytes at a time"),
    4100: ("DeclaredProgramIdMismatch", "the program is deployed at an address that it was not built for"),
}


class DecodeError(ValueError):
    """The bytes are not what the IDL describes."""


class Program:
    """Takes and returns plain values, as `values` describes them. anchorpy loads on first use."""

    def __init__(self, idl: Idl, address: Pubkey | None = None) -> None:
        self.idl = idl
        self.address = address or Pubkey.from_string(idl.address)

    @property
    def title(self) -> str:
        """Such as "the mining pool"."""
        name: str = self.idl.content["metadata"]["name"]
        return "the " + name.removeprefix("psyche_solana_").replace("_", " ")

    def at(self, address: Pubkey | None) -> "Program":
        """The same program, deployed at `address` if one is given."""
        return Program(self.idl, address or self.address)

    def instruction(self, name: str, accounts: Mapping[str, Pubkey], /, **arguments: Any) -> Instruction:
        """Accounts whose address the IDL fixes, such as the System program, need not be given."""
        from anchorpy.program.context import Context

        entry = self.idl.instructions[name]
        fixed = {a["name"]: Pubkey.from_string(a["address"]) for a in entry["accounts"] if "address" in a}
        values = [self._values.to_anchor(a["type"], arguments[a["name"]]) for a in entry["args"]]
        context = Context(accounts={**fixed, **accounts})
        built = _anchor(self.idl).instruction[name](*values, ctx=context)
        return Instruction(self.address, built.data, built.accounts)

    def instruction_name(self, data: bytes) -> str | None:
        known = self.idl.instructions.items()
        return next((name for name, entry in known if data[:8] == bytes(entry["discriminator"])), None)

    def decode_arguments(self, data: bytes) -> dict[str, Any]:
        if (name := self.instruction_name(data)) is None:
            raise DecodeError("no instruction has this discriminator")
        try:
            arguments = _anchor(self.idl).coder.instruction.parse(data).data
        except (ConstructError, ValueError, IndexError) as error:
            raise DecodeError(f"these are not the arguments of {name}") from error
        return self._values.plain_fields(self.idl.instructions[name]["args"], arguments)

    def decode_account(self, name: str, data: bytes) -> Any:
        coder = _anchor(self.idl).coder.accounts
        if data[:8] != coder.acc_name_to_discriminator[name]:
            raise DecodeError(f"the discriminator is not that of {name}")
        try:
            return self._values.to_plain(defined(name), coder.decode(data))
        except (ConstructError, ValueError, IndexError) as error:
            raise DecodeError(f"the {name} is cut short or damaged") from error

    def error(self, code: int) -> tuple[str, str] | None:
        """The name and message of one of the program's own errors, or of Anchor's."""
        from anchorpy.error import LangErrorMessage, _LangErrorCode

        for error in _anchor(self.idl).idl.errors or ():
            if error.code == code:
                return error.name, error.msg or error.name
        if code not in LangErrorMessage:
            return _NEWER_ANCHOR_ERRORS.get(code)
        message = re.sub(r"^[A-Z]", lambda first: first[0].lower(), LangErrorMessage[code])
        return _LangErrorCode(code).name, message

    @cached_property
    def _values(self) -> AnchorValues:
        return AnchorValues(self.idl, _anchor(self.idl).type)


@cache
def load(name: str) -> Program:
    return Program(read(name))


@cache
def _anchor(idl: Idl) -> "AnchorProgram":
    from anchorpy.program.core import Program as AnchorProgram
    from anchorpy.provider import Provider, Wallet
    from anchorpy_core.idl import Idl as LegacyIdl

    legacy = LegacyIdl.from_json(json.dumps(to_legacy(idl)))
    # anchorpy only encodes and decodes here, so its provider needs no connection.
    provider = Provider(cast(Any, None), Wallet.dummy())
    return AnchorProgram(legacy, Pubkey.from_string(idl.address), provider)
