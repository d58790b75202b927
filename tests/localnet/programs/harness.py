"""The compiled programs on LiteSVM, driven with raw bytes, so that no client code is trusted here."""

import hashlib
import struct
from dataclasses import dataclass

from solders.account import Account
from solders.instruction import AccountMeta, Instruction
from solders.keypair import Keypair
from solders.litesvm import LiteSVM
from solders.pubkey import Pubkey
from solders.system_program import ID as SYSTEM
from solders.transaction import Transaction
from solders.transaction_metadata import FailedTransactionMetadata
from solders.transaction_status import InstructionErrorCustom, TransactionErrorInstructionError

from localnet import program_path
from localnet.catalog import PROGRAM_IDS

COORDINATOR = Pubkey.from_string(PROGRAM_IDS["coordinator"])
AUTHORIZER = Pubkey.from_string(PROGRAM_IDS["authorizer"])
MINING_POOL = Pubkey.from_string(PROGRAM_IDS["mining_pool"])
TREASURER = Pubkey.from_string(PROGRAM_IDS["treasurer"])
COMPUTE_LIMIT = 200_000
SOL = 10**9

OK = "ok"
ABORT = "abort"


def discriminator(name):
    return hashlib.sha256(name.encode()).digest()[:8]


def vector(data, item_size=1):
    return struct.pack("<I", len(data) // item_size) + data


def u64(number):
    return None if number is None else struct.pack("<Q", number)


def option(data):
    return b"\0" if data is None else b"\1" + data


def meta(key, flags=""):
    """`flags` has `s` for a signer and `w` for a writable account."""
    return AccountMeta(key.pubkey() if isinstance(key, Keypair) else key, "s" in flags, "w" in flags)


def instruction(program, name, arguments, *accounts):
    return Instruction(program, discriminator(f"global:{name}") + arguments, list(accounts))


def with_account(call, index, key=None, flags=None):
    """The same instruction with one account's key or flags replaced."""
    accounts = list(call.accounts)
    old = accounts[index]
    old_flags = "s" * old.is_signer + "w" * old.is_writable
    accounts[index] = meta(old.pubkey if key is None else key, old_flags if flags is None else flags)
    return with_accounts(call, accounts)


def with_data(call, data):
    return Instruction(call.program_id, bytes(data), call.accounts)


def with_accounts(call, accounts):
    return Instruction(call.program_id, call.data, accounts)


@dataclass(frozen=True)
class Outcome:
    result: object  # OK, ABORT, a custom error number, an instruction error's name, or a transaction error
    logs: list[str]
    compute_units: int


class Chain:
    clock_runs = False

    def __init__(self, verify_signatures=True):
        self.svm = LiteSVM().with_sigverify(verify_signatures)
        for name, address in PROGRAM_IDS.items():
            self.svm.add_program_from_file(Pubkey.from_string(address), program_path(name))
        self.keypairs = {}
        self.fee_payer = self.wallet()
        self.set_clock(1_700_000_000, slot=1)

    def signer(self, seed=None):
        """A key that `send` can sign with. It has no account yet."""
        keypair = Keypair.from_seed(seed or hashlib.sha256(str(len(self.keypairs)).encode()).digest())
        self.keypairs[keypair.pubkey()] = keypair
        return keypair

    def wallet(self, seed=None):
        keypair = self.signer(seed)
        self.put(keypair.pubkey(), b"", SYSTEM, 10 * SOL)
        return keypair

    def put(self, address, data, owner, lamports=None):
        self.svm.set_account(address, Account(lamports or self.rent(len(data)), bytes(data), owner))

    def plant(self, data, owner):
        """An account at a new address, as no instruction would leave it."""
        address = self.signer().pubkey()
        self.put(address, data, owner)
        return address

    def patch(self, address, offset, data):
        account = self.svm.get_account(address)
        self.put(address, account.data[:offset] + data + account.data[offset + len(data) :], account.owner)

    def data(self, address):
        """None once the account is gone."""
        account = self.svm.get_account(address)
        return account.data if account and account.lamports else None

    def balance(self, key):
        return self.svm.get_balance(key.pubkey() if isinstance(key, Keypair) else key) or 0

    def rent(self, size):
        return self.svm.minimum_balance_for_rent_exemption(size)

    def set_clock(self, unix_timestamp, slot):
        clock = self.svm.get_clock()
        clock.unix_timestamp, clock.slot = self.now, self.slot = unix_timestamp, slot
        self.svm.set_clock(clock)

    def wait(self, seconds):
        self.set_clock(self.now + seconds, self.slot + 1)

    def send(self, *calls, fee_payer=None):
        fee_payer = fee_payer or self.fee_payer.pubkey()
        self.svm.expire_blockhash()  # so that a repeated instruction is a new transaction
        transaction = Transaction.new_with_payer(calls, fee_payer)
        signers = [self.keypairs[key] for key in transaction.message.signer_keys() if key in self.keypairs]
        transaction.partial_sign(signers, self.svm.latest_blockhash())
        reply = self.svm.send_transaction(transaction)
        if not isinstance(reply, FailedTransactionMetadata):
            return Outcome(OK, reply.logs(), reply.compute_units_consumed())
        error, logs = reply.err(), reply.meta().logs()
        if isinstance(error, TransactionErrorInstructionError):
            if isinstance(error.err, InstructionErrorCustom):
                error = error.err.code
            elif any(line.startswith("Program log: Aborted: ") for line in logs):
                error = ABORT
            else:
                error = str(error.err).removeprefix("InstructionErrorFieldless.")
        return Outcome(error, logs, reply.meta().compute_units_consumed())

    def do(self, *calls):
        outcome = self.send(*calls)
        assert outcome.result == OK, outcome
        return outcome
