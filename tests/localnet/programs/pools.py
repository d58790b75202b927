"""A mining pool: its instructions encoded by hand, and its fields read by offset."""

import struct

from solders.pubkey import Pubkey

from tests.localnet.programs.harness import MINING_POOL, SYSTEM, instruction, meta, option, u64
from tests.localnet.programs.tokens import TOKEN, VAULT_PROGRAMS, Token

OVER_CAP, OVER_SHARE, METADATA_TOO_LONG, ALREADY_CLAIMABLE, NOT_CLAIMABLE, FROZEN, NO_DEPOSITS = range(
    6000, 6007
)
OFFSETS = {"cap": 81, "deposited": 89, "extracted": 97, "claimed": 138}


def metadata(length=0, text=b""):
    return struct.pack("<H400s", length, text)


class Pool:
    """The methods named after instructions build them, and send nothing."""

    def __init__(self, chain, index=42, collateral=None, reward=None):
        self.chain, self.index = chain, index
        self.collateral, self.reward = collateral or Token(chain), reward or Token(chain, decimals=9)
        self.payer, self.authority = chain.wallet().pubkey(), chain.signer().pubkey()
        self.address, _ = Pubkey.find_program_address([b"Pool", u64(index)], MINING_POOL)
        self.vault, self.reward_vault = (
            self.collateral.account(self.address),
            self.reward.account(self.address),
        )

    def __getitem__(self, field):
        return struct.unpack_from("<Q", self.chain.data(self.address), OFFSETS[field])[0]

    def lender(self, user):
        return Pubkey.find_program_address([b"Lender", bytes(self.address), bytes(user)], MINING_POOL)[0]

    def deposited_and_claimed(self, user):
        return struct.unpack_from("<QQ", self.chain.data(self.lender(user)), 9)

    def create(self, described=None):
        signers = meta(self.payer, "sw"), meta(self.authority, "s")
        accounts = meta(self.address, "w"), meta(self.vault, "w"), meta(self.collateral.mint)
        arguments = u64(self.index) + (described or metadata())
        return instruction(MINING_POOL, "pool_create", arguments, *signers, *accounts, *VAULT_PROGRAMS)

    def update(self, cap=None, freeze=None, described=None):
        arguments = option(u64(cap)) + option(None if freeze is None else bytes([freeze])) + option(described)
        accounts = meta(self.authority, "s"), meta(self.address, "w")
        return instruction(MINING_POOL, "pool_update", arguments, *accounts)

    def extract(self, amount):
        accounts = self.moving(self.authority, self.collateral)
        return instruction(MINING_POOL, "pool_extract", u64(amount), *accounts, meta(TOKEN))

    def claimable(self):
        accounts = meta(self.authority, "s"), meta(self.address, "w"), meta(self.reward.mint)
        return instruction(MINING_POOL, "pool_claimable", b"", *accounts)

    def lender_create(self, user):
        accounts = meta(self.payer, "sw"), meta(user, "s"), meta(self.address), meta(self.lender(user), "w")
        return instruction(MINING_POOL, "lender_create", b"", *accounts, meta(SYSTEM))

    def deposit(self, user, amount):
        accounts = *self.moving(user, self.collateral), meta(self.lender(user), "w"), meta(TOKEN)
        return instruction(MINING_POOL, "lender_deposit", u64(amount), *accounts)

    def claim(self, user, amount):
        accounts = *self.moving(user, self.reward), meta(self.reward.mint), meta(self.lender(user), "w")
        return instruction(MINING_POOL, "lender_claim", u64(amount), *accounts, meta(TOKEN))

    def moving(self, signer, token):
        """The four accounts that open each instruction that moves tokens."""
        writable = token.account(signer), self.address, token.account(self.address)
        return meta(signer, "s"), *(meta(key, "w") for key in writable)

    def open(self, cap=None):
        self.chain.do(self.create(), self.update(cap))
        self.collateral.give(self.authority)
        return self

    def new_lender(self, holding=0):
        user = self.chain.signer().pubkey()
        self.collateral.give(user, holding)
        self.reward.give(user)
        self.chain.do(self.lender_create(user))
        return user

    def pay_in(self, amount):
        self.reward.give(self.address, amount)
