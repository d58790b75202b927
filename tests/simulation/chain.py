"""The coordinator program on LiteSVM, with a clock that follows the timeline."""

import struct
from functools import cache

from solders.message import Message
from solders.signature import Signature
from solders.transaction import Transaction
from solders.transaction_metadata import FailedTransactionMetadata

from chain_client import decode_coordinator
from chain_client.protocol.state import NodeIdentity
from tests.localnet.programs import runs
from tests.localnet.programs.harness import COORDINATOR, SOL, SYSTEM, Chain, meta

GENESIS = 1_700_000_000
SLOT_SECONDS = 0.4
_METADATA = bytes(389)


@cache
def _created_run():
    """Shared by all schedules, since loading the programs takes longer than many of them."""
    run = runs.Run(Chain(verify_signatures=False))
    run.chain.do(run.init_coordinator())
    run.clients = [run.chain.wallet() for _ in range(32)]
    return run, run.chain.data(run.address)


def _witness_bytes(witness):
    proof, filters = witness.proof, (witness.participant_bloom, witness.broadcast_bloom)
    packed = b"".join(struct.pack("<24Q", *bloom.keys, *bloom.bits) for bloom in filters)
    return struct.pack("<QQB", proof.position, proof.index, proof.witness) + packed + witness.broadcast_merkle


class Coordinator:
    """`publish` gets the account once for each slot in which it changed, as an RPC's subscribers do."""

    def __init__(self, timeline, schedule, publish):
        self._timeline, self._publish = timeline, publish
        self._run, blank = _created_run()
        self._chain, self._config = self._run.chain, dict(schedule.config)
        self._chain.put(self._run.address, blank, COORDINATOR)
        self._chain.put(self._chain.fee_payer.pubkey(), b"", SYSTEM, 10 * SOL)
        keys = [bytes(wallet.pubkey()) for wallet in self._run.clients[: schedule.clients]]
        self.identities = [NodeIdentity(key, key) for key in keys]
        self.history, self._data, self._slot_is_open = [], None, False

        model = bytearray(runs.model())
        struct.pack_into("<I", model, 5, schedule.cold_start_steps)
        assert self.execute(self._run.update(config=runs.config(**self._config), model=bytes(model)))
        assert self.execute(self._run.set_paused(False))
        self._close_slot()

    @property
    def state(self):
        return self.history[-1]

    def execute(self, instruction):
        now = self._timeline.now
        self._chain.set_clock(GENESIS + int(now), int(now / SLOT_SECONDS))
        # Nobody forges a transaction here, so the time that signing takes is saved.
        svm, payer = self._chain.svm, self._chain.fee_payer.pubkey()
        message = Message.new_with_blockhash([instruction], payer, svm.latest_blockhash())
        signatures = [Signature.new_unique() for _ in message.signer_keys()]
        if isinstance(
            svm.send_transaction(Transaction.populate(message, signatures)), FailedTransactionMetadata
        ):
            return False
        if not self._slot_is_open:
            self._slot_is_open = True
            self._timeline.after(SLOT_SECONDS - now % SLOT_SECONDS, self._close_slot)
        return True

    def _close_slot(self):
        self._slot_is_open = False
        data = self._chain.data(self._run.address)
        if data[:-8] != self._data:  # a tick that does nothing changes only the nonce
            self._data = data[:-8]
            self.history.append(decode_coordinator(data).state)
            self._timeline.after(0, self._publish, len(self.history) - 1)

    # Instructions

    def join(self, client):
        wallet = self._run.clients[client]
        accounts = meta(wallet, "s"), meta(self._run.authorization)
        return self._run.call("join_run", bytes(wallet.pubkey()) * 2, *accounts)

    def tick(self, client):
        return self._signed(client, "tick")

    def warmup_witness(self, client, witness):
        return self._signed(client, "warmup_witness", _witness_bytes(witness))

    def witness(self, client, witness):
        return self._signed(client, "witness", _witness_bytes(witness) + _METADATA)

    def health_check(self, client, duty):
        proof = struct.pack("<BQQ", runs.TRAINER, duty.position, duty.index)
        return self._signed(client, "health_check", duty.client.signer + duty.client.p2p_identity + proof)

    def set_paused(self, paused):
        return self._run.set_paused(paused)

    def update(self, **changes):
        self._config |= changes
        return self._run.update(config=runs.config(**self._config))

    def _signed(self, client, name, arguments=b""):
        return self._run.signed(self._run.clients[client], name, arguments)
