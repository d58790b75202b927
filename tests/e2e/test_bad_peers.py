"""Two honest clients in an epoch with members that each misbehave in one way."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import replace
from hashlib import sha256

import numpy as np
import psutil
from solders.keypair import Keypair

from chain_client.chain.programs.authorizer import find_authorization
from chain_client.chain.programs.coordinator.run import Run
from chain_client.chain.tx.sender import Sender, airdrop
from chain_client.concurrency import Signal, background
from chain_client.protocol.announcements import Announcement, Kind, ResultClaim
from chain_client.protocol.epoch import Epoch
from chain_client.protocol.state import NodeIdentity, RunState
from chain_client.swarm import messages
from chain_client.swarm.transport import PeerError
from tests.e2e.harness import PATIENCE
from tests.swarm.support import listening
from trainer.distro.payload import PayloadSchema, TensorResult, write_header
from trainer.distro.settings import DistroSettings
from trainer.models.folder import list_tensors

REFUSED = {
    "oversized": "more than a result",
    "truncated": "cut short",
    "misshapen": "dims",
    "non-finite": "finite",
    "replayed": "not for the step",
    "copied": "a copy",
}
IGNORED = ["forged", "two-faced", "stalled", "flood"]


class Rogue:
    def __init__(self, vice, shapes, victim):
        self.vice, self.shapes, self.victim = vice, shapes, victim
        self.wallet, self.identity = Keypair(), Keypair()
        self.epoch, self.changed, self.payloads = None, Signal(), {}

    async def take_part(self, run):
        me = NodeIdentity(bytes(self.wallet.pubkey()), bytes(self.identity.pubkey()))
        await airdrop(run.connection, self.wallet.pubkey(), 10**8)
        grant = await find_authorization(run.connection, run.join_authority, self.wallet.pubkey())
        async with listening(self.answer, identity=self.identity, run=bytes(run.account_address)) as listener:
            self.peers = listener.peers
            await Sender(run.connection, self.wallet).send([run.join(me, grant)])
            await self.changed.until(lambda: self.epoch)
            await asyncio.gather(*(self.flood() for _ in range(40 if self.vice == "flood" else 0)))
            await asyncio.Event().wait()

    def observe(self, state):
        if self.epoch:
            self.epoch.observe(state)
        elif state.coordinator.run_state is not RunState.WaitingForMembers:
            self.epoch = Epoch(bytes(self.wallet.pubkey()), state)
        self.changed.notify()

    async def flood(self):
        while True:
            with suppress(PeerError):
                await self.peers.ask(
                    self.epoch.members[self.victim].p2p_identity, messages.GetResults(self.epoch.id, 0)
                )
            await asyncio.sleep(0.1)

    async def answer(self, peer, request):
        if isinstance(request, messages.CheckpointStatus):
            return messages.CHECKPOINT_STATUS.encode(messages.CheckpointStatus(99, None, ()))
        if isinstance(request, messages.GetPayload) and request.digest in self.payloads:
            await asyncio.sleep(PATIENCE if self.vice == "stalled" else 0)
            return self.payloads[request.digest]
        if not isinstance(request, messages.PollAnnouncements) or self.vice == "flood":
            raise PeerError("is not in the mood")
        height, me = -(-(request.position - Kind.RESULT) // len(Kind)), bytes(self.wallet.pubkey())
        await self.changed.until(
            lambda: self.epoch and me in getattr(self.epoch.rounds.get(height), "batches", ())
        )
        payload, commitment = await self.payload(self.epoch.rounds[height], peer)
        claim = ResultClaim(
            commitment, sha256(payload).digest(), 2**40 if self.vice == "oversized" else len(payload)
        )
        self.payloads[claim.digest] = payload
        announcement = Announcement(me, self.epoch.id, height, Kind.RESULT, None, claim)
        if self.vice == "forged":
            signed = self.peers.signer.sign(replace(announcement, sender=self.victim))
            return messages.ANNOUNCEMENTS.encode((signed, replace(signed, sender=me)))
        return messages.ANNOUNCEMENTS.encode((self.peers.signer.sign(announcement),))

    async def payload(self, round, asker):
        schema = PayloadSchema(
            self.shapes, DistroSettings(16, 4 if self.vice == "misshapen" else 8, one_bit=False)
        )
        random = np.random.default_rng(
            [round.step, *self.vice.encode(), *(asker if self.vice == "two-faced" else ())]
        )
        results = {
            name: TensorResult(
                np.tile(np.arange(c.kept), (c.count, 1)), random.normal(size=(c.count, c.kept)).astype("f4")
            )
            for name, c in schema.chunkings.items()
        }
        batch = round.batches[bytes(self.wallet.pubkey())]
        payload = schema.write(results, step=round.step - (self.vice == "replayed"), batch=batch)
        if self.vice == "copied":
            stolen = await self.steal(round.height)
            header = schema.check(stolen)
            content = stolen.removeprefix(write_header(header.step, header.trainer_nonce, header.batch))
            payload = write_header(round.step, 0, batch) + content
        spoilt = {
            "truncated": payload[:-9],
            "non-finite": payload.replace(
                results["model.norm.weight"].values.tobytes()[:4], np.float32("nan").tobytes()
            ),
        }
        return spoilt.get(self.vice, payload), schema.check(payload).commitment

    async def steal(self, height):
        victim = self.epoch.members[self.victim].p2p_identity
        news = await self.peers.ask(
            victim, messages.PollAnnouncements(self.epoch.id, height * len(Kind) + Kind.RESULT)
        )
        for announcement in messages.ANNOUNCEMENTS.decode(news):
            if announcement.claim:
                return await self.peers.ask(victim, messages.GetPayload(announcement.claim.digest))
        raise PeerError("has nothing to steal")


def test_bad_results_are_refused_and_the_honest_agree(testbed):
    members, batch = (
        2 + len(REFUSED) + len(IGNORED),
        {"global_batch_size_start": 24, "global_batch_size_end": 24},
    )
    timing = {"epoch_time": 100_000, "round_witness_time": 20}  # both honest witnesses must land
    testbed.create_run(members, steps=6, min_clients=2, quantize_1bit=False, **timing, **batch)
    shapes = {name: tensor.shape for name, tensor in list_tensors(testbed.folder / "model").items()}
    honest = [testbed.client().start("--linger", 5) for _ in range(2)]
    rogues = {vice: Rogue(vice, shapes, bytes(honest[0].key)) for vice in (*REFUSED, *IGNORED)}
    for client in honest:
        client.wait_for("Joined")
    node = psutil.Process(honest[0].process.pid)
    memory = [node.memory_info().rss]

    async def misbehave(connection):
        run = await Run.find(connection, testbed.run_id)
        async with (
            asyncio.timeout(PATIENCE),
            background(*(rogue.take_part(run) for rogue in rogues.values())),
            aclosing(run.follow()) as accounts,
        ):
            while (state := (await anext(accounts)).state).coordinator.run_state is not RunState.Finished:
                memory.append(node.memory_info().rss)
                for rogue in rogues.values():
                    rogue.observe(state)

    testbed.on_chain(misbehave)
    testbed.finish(*honest)
    assert max(memory) - memory[0] < 100 * 2**20
    for client in honest:
        assert [(event["step"], event["results"]) for event in client.events("Applied")] == [
            (s, 2) for s in (1, 2, 3, 4)
        ]
        reasons = {event["wallet"]: event["reason"] for event in client.events("Refused")}
        assert reasons.keys() == {str(rogues[vice].wallet.pubkey()) for vice in REFUSED}
        assert all(why in reasons[str(rogues[vice].wallet.pubkey())] for vice, why in REFUSED.items())
    accused = {event["wallet"] for client in honest for event in client.events("Dropped")}
    assert accused and not accused & {str(client.key) for client in honest}
