"""The harness's chain over JSON-RPC. Failing transactions skip preflight, so they are really executed."""

import base64
import itertools
import struct
import time

from solders.compute_budget import set_compute_unit_limit
from solders.hash import Hash
from solders.keypair import Keypair
from solders.sysvar import CLOCK
from solders.transaction import Transaction

from tests.localnet.programs.harness import COMPUTE_LIMIT, OK, SOL, Outcome

CONFIRMED = {"commitment": "confirmed"}
TIMEOUT = 120  # seconds


def until(answer):
    deadline = time.monotonic() + TIMEOUT
    while not (value := answer()):
        assert time.monotonic() < deadline, "the network stalled"
        time.sleep(0.01)
    return value


class RemoteChain:
    clock_runs = True

    def __init__(self, http):
        self.http = http
        self.keypairs = {}
        self.sent = itertools.count()
        self.fee_payer = self.wallet()

    def call(self, method, *params):
        reply = self.http.post(
            "", json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        ).json()
        assert "error" not in reply, reply
        return reply["result"]

    def signer(self):
        keypair = Keypair()
        self.keypairs[keypair.pubkey()] = keypair
        return keypair

    def wallet(self):
        keypair = self.signer()
        self.call("requestAirdrop", str(keypair.pubkey()), 10 * SOL)
        until(lambda: self.balance(keypair.pubkey()))
        return keypair

    def data(self, address):
        account = self.call("getAccountInfo", str(address), {"encoding": "base64", **CONFIRMED})["value"]
        return account and base64.b64decode(account["data"][0])

    def balance(self, address):
        return self.call("getBalance", str(address), CONFIRMED)["value"]

    def rent(self, size):
        return self.call("getMinimumBalanceForRentExemption", size)

    @property
    def now(self):
        return struct.unpack_from("<q", self.data(CLOCK), 32)[0]

    def wait(self, seconds):
        end = self.now + seconds
        until(lambda: self.now >= end)

    def send(self, *calls):
        # A limit of its own makes a repeated instruction a new transaction.
        limit = set_compute_unit_limit(COMPUTE_LIMIT + next(self.sent))
        transaction = Transaction.new_with_payer([limit, *calls], self.fee_payer.pubkey())
        blockhash = Hash.from_string(self.call("getLatestBlockhash", CONFIRMED)["value"]["blockhash"])
        transaction.sign([self.keypairs[key] for key in transaction.message.signer_keys()], blockhash)
        encoded = base64.b64encode(bytes(transaction)).decode()
        signature = self.call("sendTransaction", encoded, {"encoding": "base64", "skipPreflight": True})
        meta = until(lambda: self.call("getTransaction", signature, CONFIRMED))["meta"]
        match meta["err"]:
            case None:
                result = OK
            case {"InstructionError": [_, {"Custom": number}]}:
                result = number
            case error:
                result = error
        return Outcome(result, meta["logMessages"], meta["computeUnitsConsumed"])

    def do(self, *calls):
        outcome = self.send(*calls)
        assert outcome.result == OK, outcome
        return outcome
