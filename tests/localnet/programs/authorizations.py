"""The authorizer's instructions and account, encoded by hand."""

import struct

from solders.pubkey import Pubkey

from tests.localnet.programs.harness import AUTHORIZER, SYSTEM, discriminator, instruction, meta, vector

ANYONE = Pubkey.default()
JOIN_SCOPE = b"CoordinatorJoinRun"


def keys(delegates):
    return vector(b"".join(map(bytes, delegates)), item_size=32)


class Authorization:
    """Its methods build instructions, and send nothing."""

    def __init__(self, payer, grantor, grantee, scope=JOIN_SCOPE):
        self.payer, self.grantor, self.grantee, self.scope = payer, grantor, grantee, scope
        seeds = [b"Authorization", bytes(grantor), bytes(grantee), scope[:32]]
        self.address, self.bump = Pubkey.find_program_address(seeds, AUTHORIZER)

    def encoded(self, active, delegates, timestamp):
        identity = bytes([self.bump]) + bytes(self.grantor) + bytes(self.grantee) + vector(self.scope)
        state = bytes([active]) + keys(delegates) + struct.pack("<q", timestamp)
        return discriminator("account:Authorization") + identity + state

    def create(self):
        accounts = meta(self.payer, "sw"), meta(self.grantor, "s"), meta(self.address, "w"), meta(SYSTEM)
        arguments = bytes(self.grantee) + vector(self.scope)
        return instruction(AUTHORIZER, "authorization_create", arguments, *accounts)

    def grantor_update(self, active):
        accounts = meta(self.grantor, "s"), meta(self.address, "w")
        return instruction(AUTHORIZER, "authorization_grantor_update", bytes([active]), *accounts)

    def grantee_update(self, added=(), clear=False):
        accounts = meta(self.payer, "sw"), meta(self.grantee, "s"), meta(self.address, "w"), meta(SYSTEM)
        arguments = bytes([clear]) + keys(added)
        return instruction(AUTHORIZER, "authorization_grantee_update", arguments, *accounts)

    def close(self, spill):
        accounts = meta(self.grantor, "s"), meta(spill, "w"), meta(self.address, "w"), meta(SYSTEM)
        return instruction(AUTHORIZER, "authorization_close", b"", *accounts)


def open_to_anyone(chain, grantor):
    authorization = Authorization(grantor.pubkey(), grantor.pubkey(), ANYONE)
    chain.do(authorization.create(), authorization.grantor_update(active=True))
    return authorization.address
