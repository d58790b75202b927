"""The embedded chain behind its JSON-RPC front, with no sockets and a clock that the test moves."""

import base64
import json
from functools import partial

from solders.hash import Hash
from solders.keypair import Keypair
from solders.message import Message, MessageV0
from solders.system_program import create_account, transfer
from solders.transaction import VersionedTransaction
from spl.token import instructions as token
from spl.token.constants import MINT_LEN, TOKEN_PROGRAM_ID

from localnet.embedded.bank import Bank
from localnet.embedded.timeline import Timeline
from localnet.rpc.protocol import answer
from localnet.rpc.server import METHODS

SOL = 10**9


def request(method, *params, id=1):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def encode(value):
    return base64.b64encode(bytes(value)).decode()


def pay(sender, recipient, lamports):
    return transfer({"from_pubkey": sender.pubkey(), "to_pubkey": recipient, "lamports": lamports})


class Chain:
    def __init__(self, speed=1):
        self.now = 0.0
        self.bank = Bank({}, Timeline(speed, lambda: self.now))
        self.payer = self.wallet()

    def wait(self, seconds):
        self.now += seconds
        self.bank.open_slot()

    def post(self, body):
        return answer(body, partial(METHODS.call, self.bank))

    def raw(self, method, *params):
        return self.post(json.dumps(request(method, *params), default=str))

    def call(self, method, *params):
        reply = json.loads(self.raw(method, *params))
        assert "error" not in reply, reply
        return reply["result"]

    def value(self, method, *params):
        return self.call(method, *params)["value"]

    def error(self, method, *params):
        return json.loads(self.raw(method, *params))["error"]

    def wallet(self, lamports=1000 * SOL):
        wallet = Keypair()
        self.call("requestAirdrop", wallet.pubkey(), lamports)
        return wallet

    def balance(self, address):
        return self.value("getBalance", address)

    def status(self, signature):
        return self.value("getSignatureStatuses", [signature])[0]

    def sign(self, *instructions, signers=(), payer=None, tables=None):
        payer = payer or self.payer
        blockhash = Hash.from_string(self.value("getLatestBlockhash")["blockhash"])
        if tables is None:
            message = Message.new_with_blockhash(instructions, payer.pubkey(), blockhash)
        else:
            message = MessageV0.try_compile(payer.pubkey(), instructions, tables, blockhash)
        return VersionedTransaction(message, [payer, *signers])

    def payment(self, lamports=SOL, to=None):
        return self.sign(pay(self.payer, to or Keypair().pubkey(), lamports))

    def send(self, transaction, **config):
        return self.call("sendTransaction", encode(transaction), {"encoding": "base64", **config})

    def refusal(self, transaction):
        return self.error("sendTransaction", encode(transaction), {"encoding": "base64"})

    def run(self, *instructions, **options):
        return self.send(self.sign(*instructions, **options))

    def creation(self, account, size, owner):
        lamports = self.call("getMinimumBalanceForRentExemption", size)
        addresses = {"from_pubkey": self.payer.pubkey(), "to_pubkey": account.pubkey(), "owner": owner}
        return create_account({**addresses, "lamports": lamports, "space": size})

    def allocate(self, size, owner):
        account = Keypair()
        self.run(self.creation(account, size, owner), signers=[account])
        return account.pubkey()

    def mint(self, decimals=6):
        mint = self.allocate(MINT_LEN, TOKEN_PROGRAM_ID)
        params = token.InitializeMintParams(decimals, TOKEN_PROGRAM_ID, mint, self.payer.pubkey())
        self.run(token.initialize_mint(params))
        return mint

    def holding(self, mint, owner, units=0):
        """A token account, which another program creates by a cross-program call, and the signature."""
        payer = self.payer.pubkey()
        address = token.get_associated_token_address(owner, mint)
        signature = self.run(
            token.create_associated_token_account(payer, owner, mint),
            token.mint_to(token.MintToParams(TOKEN_PROGRAM_ID, mint, address, payer, units)),
        )
        return address, signature
