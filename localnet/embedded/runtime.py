"""Runs a transaction and says what it would write, changing nothing.

LiteSVM executes the instructions. The validator's rules that it leaves out are here: priority fees, rent
for accounts without data, and read-only sysvars.
"""

import base64
import json
from dataclasses import dataclass, field
from typing import Any

from based58 import b58encode
from solders import system_program, sysvar
from solders.account import Account
from solders.address_lookup_table_account import ID as LOOKUP_TABLE_PROGRAM
from solders.address_lookup_table_account import AddressLookupTable, SlotHashes
from solders.instruction import CompiledInstruction
from solders.litesvm import LiteSVM
from solders.message import MessageV0
from solders.pubkey import Pubkey
from solders.rpc.responses import RpcSimulateTransactionResult
from solders.transaction import VersionedTransaction
from solders.transaction_metadata import FailedTransactionMetadata, TransactionMetadata

from localnet.embedded.accounts import CLOSED, Accounts, debited
from localnet.embedded.fees import Fee, fee_for
from localnet.embedded.x87 import empty_x87_stack

# A TransactionError in its JSON form, such as "AccountNotFound" or {"InstructionError": [0, {"Custom": 1}]}.
TxError = str | dict[str, Any]

_RUNTIME_OWNERS = {
    Pubkey.from_string("Sysvar1111111111111111111111111111111111111"),
    Pubkey.from_string("NativeLoader1111111111111111111111111111111"),
}


class InvalidTransaction(Exception):
    """The transaction is too malformed to be tried."""


@dataclass(frozen=True, slots=True)
class LoadedTransaction:
    """A transaction with its lookup tables resolved."""

    transaction: VersionedTransaction
    writable: list[Pubkey]
    readonly: list[Pubkey]

    @property
    def keys(self) -> list[Pubkey]:
        return [*self.transaction.message.account_keys, *self.writable, *self.readonly]


@dataclass(frozen=True, slots=True)
class Execution:
    err: TxError | None
    # Empty when the transaction cannot land at all. One that lands and fails writes its fee.
    writes: dict[Pubkey, Account] = field(default_factory=dict)
    logs: list[str] = field(default_factory=list)
    units: int = 0
    inner_instructions: list[dict[str, Any]] = field(default_factory=list)
    return_data: dict[str, Any] | None = None


class Runtime:
    def __init__(self, svm: LiteSVM, accounts: Accounts) -> None:
        self._svm = svm
        self._accounts = accounts

    def load(self, transaction: VersionedTransaction) -> LoadedTransaction:
        loaded = LoadedTransaction(transaction, [], [])
        message = transaction.message
        for lookup in message.address_table_lookups if isinstance(message, MessageV0) else ():
            loaded.writable.extend(self._look_up(lookup.account_key, lookup.writable_indexes))
            loaded.readonly.extend(self._look_up(lookup.account_key, lookup.readonly_indexes))
        return loaded

    def run(self, loaded: LoadedTransaction, *, verify: bool) -> Execution:
        message, keys = loaded.transaction.message, loaded.keys
        fee = fee_for(message)
        payer = self._accounts.get(keys[0])
        if payer is None:
            return Execution("AccountNotFound")
        if error := self._cannot_pay(payer, fee):
            return Execution(error)
        fee_only = {keys[0]: debited(payer, fee.total)}
        if not all(self._accounts.balance(keys[each.program_id_index]) for each in message.instructions):
            return Execution("ProgramAccountNotFound", fee_only)

        self._svm.set_account(keys[0], debited(payer, fee.priority))
        try:
            result = self._svm.with_sigverify(verify).simulate_transaction(loaded.transaction)
        finally:
            empty_x87_stack()
            self._svm.set_account(keys[0], payer)

        meta = result.meta()
        if isinstance(result, FailedTransactionMetadata):
            err = json.loads(RpcSimulateTransactionResult(result.err()).to_json())["err"]
            was_run = bool(meta.inner_instructions()) or err == "InvalidProgramForExecution"
            return _execution(err, fee_only if was_run else {}, meta)
        writes = {}
        for key, account in result.post_accounts():
            balance = self._accounts.balance(key)
            if self._is_reserved(key):
                if account.lamports != balance:
                    return _execution("InvalidWritableAccount", fee_only, meta)
            elif self._owes_rent(account):
                return _execution(_rent_failure(keys.index(key)), fee_only, meta)
            elif account.lamports or balance:
                writes[key] = account if account.lamports else CLOSED
        if not self._accounts.have_room_for(writes):
            return _execution("WouldExceedAccountDataTotalLimit", {}, meta)
        return _execution(None, writes, meta)

    def _cannot_pay(self, payer: Account, fee: Fee) -> TxError | None:
        if payer.owner != system_program.ID or payer.data:
            return "InvalidAccountForFee"
        if payer.lamports < fee.total:
            return "InsufficientFundsForFee"
        return _rent_failure(0) if self._owes_rent(debited(payer, fee.total)) else None

    def _is_reserved(self, address: Pubkey) -> bool:
        """Whether it is a sysvar or a built-in program: those are there from the start, and read-only."""
        if address == sysvar.INSTRUCTIONS:
            return True
        account = None if self._accounts.was_written(address) else self._accounts.get(address)
        return account is not None and account.owner in _RUNTIME_OWNERS

    def _owes_rent(self, account: Account) -> bool:
        return 0 < account.lamports < self._svm.minimum_balance_for_rent_exemption(len(account.data))

    def _look_up(self, address: Pubkey, indexes: bytes) -> list[Pubkey]:
        account = self._accounts.get(address)
        if account is None:
            raise InvalidTransaction("Transaction loads an address table account that doesn't exist")
        if account.owner != LOOKUP_TABLE_PROGRAM:
            raise InvalidTransaction("Transaction loads an address table account with an invalid owner")
        try:
            table = AddressLookupTable.deserialize(account.data)
            slot_hashes = SlotHashes(self._svm.get_slot_hashes())
            return table.lookup(self._svm.get_clock().slot, list(indexes), slot_hashes)
        except ValueError as error:
            raise InvalidTransaction(f"Transaction address table lookup failed: {error}") from error


def _rent_failure(index: int) -> TxError:
    return {"InsufficientFundsForRent": {"account_index": index}}


def _execution(err: TxError | None, writes: dict[Pubkey, Account], meta: TransactionMetadata) -> Execution:
    inner = [
        {"index": index, "instructions": [_inner_instruction(each) for each in invoked]}
        for index, invoked in enumerate(meta.inner_instructions())
        if invoked
    ]
    returned = meta.return_data()  # type: ignore[attr-defined]  # misnamed in solders' stubs
    return_data = None
    if returned.data:
        encoded = base64.b64encode(returned.data).decode()
        return_data = {"programId": str(returned.program_id), "data": [encoded, "base64"]}
    return Execution(err, writes, meta.logs(), meta.compute_units_consumed(), inner, return_data)


def _inner_instruction(inner: Any) -> dict[str, Any]:
    return encode_instruction(inner.instruction(), inner.stack_height())


def encode_instruction(instruction: CompiledInstruction, stack_height: int | None = None) -> dict[str, Any]:
    return {
        "programIdIndex": instruction.program_id_index,
        "accounts": list(instruction.accounts),
        "data": b58encode(instruction.data).decode(),
        "stackHeight": stack_height,
    }
