"""A run that the treasurer owns: its instructions encoded by hand, and its fields read by offset."""

import struct

from solders.pubkey import Pubkey

from tests.localnet.programs.harness import (
    COORDINATOR,
    SYSTEM,
    TREASURER,
    instruction,
    meta,
    option,
    u64,
    vector,
)
from tests.localnet.programs.runs import ACCOUNT_SIZE, Run
from tests.localnet.programs.tokens import TOKEN, VAULT_PROGRAMS, Token, allocation

OVER_EARNED, RUN_ID_TOO_LONG = 6000, 6001
ROSTER, ROSTER_LENGTH, RATES = 94_424, 119_000, 119_032  # offsets in the coordinator account


def blank_coordinator(chain):
    address = chain.signer().pubkey()
    chain.do(allocation(chain, address, ACCOUNT_SIZE, COORDINATOR))
    return address


class PaidRun(Run):
    """`address` is still the coordinator account. The treasurer's own is `treasury`."""

    def __init__(self, chain, index=42, run_id=b"test", token=None, address=None):
        self.chain, self.index, self.run_id, self.clients = chain, index, run_id, []
        self.token, self.address = token or Token(chain), address or blank_coordinator(chain)
        self.payer, self.owner, self.join_authority = (
            chain.wallet().pubkey(),
            chain.signer(),
            chain.signer().pubkey(),
        )
        self.instance, _ = Pubkey.find_program_address([b"coordinator", run_id[:32]], COORDINATOR)
        self.treasury, _ = Pubkey.find_program_address([b"Run", u64(index)], TREASURER)
        self.vault = self.token.account(self.treasury)

    def participant(self, user):
        return Pubkey.find_program_address([b"Participant", bytes(self.treasury), bytes(user)], TREASURER)[0]

    def claimed(self, user=None):
        """Base units and points: the user's, or the run's totals."""
        address, offset = (self.participant(user), 9) if user else (self.treasury, 177)
        return struct.unpack_from("<QQ", self.chain.data(address), offset)

    def run_create(self, client_version=b"test"):
        texts = vector(self.run_id) + vector(client_version)
        arguments = u64(self.index) + texts + bytes(self.owner.pubkey()) + bytes(self.join_authority)
        ours = meta(self.payer, "sw"), meta(self.treasury, "w"), meta(self.vault, "w"), meta(self.token.mint)
        theirs = meta(self.instance, "w"), meta(self.address, "w"), meta(COORDINATOR)
        return instruction(TREASURER, "run_create", arguments, *ours, *theirs, *VAULT_PROGRAMS)

    def run_update(
        self,
        metadata=None,
        config=None,
        model=None,
        progress=None,
        earning=None,
        slashing=None,
        paused=None,
        version=None,
    ):
        switches = [None if paused is None else bytes([paused]), version and vector(version)]
        values = [metadata, config, model, progress, u64(earning), u64(slashing), *switches]
        accounts = meta(self.owner, "s"), meta(self.treasury), meta(self.instance), meta(self.address, "w")
        arguments = b"".join(map(option, values))
        return instruction(TREASURER, "run_update", arguments, *accounts, meta(COORDINATOR))

    def participant_create(self, user):
        signers = meta(self.payer, "sw"), meta(user, "s")
        accounts = meta(self.treasury), meta(self.participant(user), "w"), meta(SYSTEM)
        return instruction(TREASURER, "participant_create", b"", *signers, *accounts)

    def claim(self, user, points):
        writable = (meta(key, "w") for key in (self.token.account(user), self.treasury, self.vault))
        accounts = meta(user, "s"), *writable, meta(self.address), meta(self.participant(user), "w")
        return instruction(TREASURER, "participant_claim", u64(points), *accounts, meta(TOKEN))

    def open(self):
        self.chain.do(self.run_create())
        return self

    def add_participant(self, user):
        self.token.give(user)
        self.chain.do(self.participant_create(user))
        return user

    def set_roster(self, earnings, slashed=0):
        """Writes (signer, points earned) pairs, as epochs of training would have."""
        entries = b"".join(
            bytes(key) + bytes(40) + struct.pack("<3Q", won, slashed, 0) for key, won in earnings
        )
        self.chain.patch(self.address, ROSTER, entries)
        self.chain.patch(self.address, ROSTER_LENGTH, u64(len(earnings)))
