"""Mints and token accounts, made by the real SPL programs."""

import struct

from solders.system_program import create_account
from spl.token import instructions as spl
from spl.token.constants import ACCOUNT_LEN, MINT_LEN
from spl.token.constants import ASSOCIATED_TOKEN_PROGRAM_ID as ASSOCIATED_TOKEN
from spl.token.constants import TOKEN_PROGRAM_ID as TOKEN

from tests.localnet.programs.harness import SYSTEM, meta

INSUFFICIENT_FUNDS, ACCOUNT_FROZEN = 1, 17
VAULT_PROGRAMS = meta(ASSOCIATED_TOKEN), meta(TOKEN), meta(SYSTEM)


def allocation(chain, address, size, owner):
    keys = {"from_pubkey": chain.fee_payer.pubkey(), "to_pubkey": address, "owner": owner}
    return create_account({**keys, "lamports": chain.rent(size), "space": size})


def units(chain, account):
    """None if the token account does not exist."""
    data = chain.data(account)
    return data and struct.unpack_from("<Q", data, 64)[0]


class Token:
    def __init__(self, chain, decimals=6):
        self.chain, self.mint, self.issuer = chain, chain.signer().pubkey(), chain.fee_payer.pubkey()
        params = spl.InitializeMintParams(decimals, TOKEN, self.mint, self.issuer, self.issuer)
        chain.do(allocation(chain, self.mint, MINT_LEN, TOKEN), spl.initialize_mint(params))

    def account(self, owner):
        return spl.get_associated_token_address(owner, self.mint)

    def balance(self, owner):
        return units(self.chain, self.account(owner))

    def give(self, owner, amount=0):
        """Mints into the owner's associated account, which is created if need be."""
        create = spl.create_idempotent_associated_token_account(self.issuer, owner, self.mint)
        issue = spl.mint_to(spl.MintToParams(TOKEN, self.mint, self.account(owner), self.issuer, amount))
        self.chain.do(create, issue)
        return self.account(owner)

    def second_account(self, owner):
        """An empty one that is not at the associated address."""
        address = self.chain.signer().pubkey()
        initialize = spl.initialize_account(spl.InitializeAccountParams(TOKEN, address, self.mint, owner))
        self.chain.do(allocation(self.chain, address, ACCOUNT_LEN, TOKEN), initialize)
        return address

    def transfer(self, owner, destination, amount):
        return spl.transfer(spl.TransferParams(TOKEN, self.account(owner), destination, owner, amount))

    def approve(self, owner):
        return spl.approve(spl.ApproveParams(TOKEN, self.account(owner), self.issuer, owner, 1))

    def revoke(self, owner):
        return spl.revoke(spl.RevokeParams(TOKEN, self.account(owner), owner))

    def freeze(self, owner):
        return spl.freeze_account(spl.FreezeAccountParams(TOKEN, self.account(owner), self.mint, self.issuer))
