"""One epoch's trade in announcements and results.

Everything is pulled. A member keeps what it has said and what it holds, and the others ask for what they
lack, so a message is never too early, and a lost one is simply asked for again.
"""

import asyncio
import itertools
import random
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256

from chain_client.concurrency import Signal, background
from chain_client.protocol.announcements import Announcement, Kind, ResultClaim
from chain_client.protocol.epoch import Epoch
from chain_client.protocol.state import NodeIdentity
from chain_client.swarm.messages import ANNOUNCEMENTS, GetPayload, GetResults, PollAnnouncements
from chain_client.swarm.peers import Peers, retry_pauses
from chain_client.swarm.transport import PeerError

NEWS_WAIT_SECONDS = 8.0  # under the transport's patience with a silent stream
_EXPECTED_RATE = 1 << 20  # bytes a second
_NEWS_LIMIT = 16 * 1024


class Exchange:
    """Feeds `epoch` with what the members say. `changed` tells, and is told, when the epoch learns more."""

    def __init__(
        self, epoch: Epoch, peers: Peers, changed: Signal, on_download: Callable[[int], None]
    ) -> None:
        self._epoch, self._peers, self._changed, self._on_download = epoch, peers, changed, on_download
        self.epoch_id = epoch.id
        self._said: list[Announcement] = []
        self._spoke = Signal()
        self._payloads: dict[Announcement, bytes] = {}

    def announce(self, height: int, kind: Kind) -> None:
        self._say(self._epoch.announcement(height, kind))

    def publish(self, height: int, payload: bytes, commitment: bytes, trainer_nonce: int) -> Announcement:
        claim = ResultClaim(commitment, sha256(payload).digest(), len(payload))
        announcement = self._say(self._epoch.announcement(height, Kind.RESULT, claim))
        self.keep(announcement, payload, trainer_nonce)
        return announcement

    def keep(self, announcement: Announcement, payload: bytes, trainer_nonce: int) -> None:
        """Hold a checked result, for ourselves and for whoever asks."""
        self._payloads[announcement] = payload
        self._epoch.received(announcement, trainer_nonce)
        self._changed.notify()

    def payload(self, announcement: Announcement) -> bytes:
        return self._payloads[announcement]

    def forget_old_rounds(self) -> None:
        oldest = min(self._epoch.rounds, default=0)
        self._said = [announcement for announcement in self._said if announcement.height >= oldest]
        self._payloads = {result: data for result, data in self._payloads.items() if result.height >= oldest}

    async def listen(self, member: NodeIdentity) -> None:
        """Hear what one member says, until cancelled."""
        position, pauses = 0, retry_pauses()
        while True:
            asked_from = position
            with suppress(PeerError):
                reply = await self._peers.ask(
                    member.p2p_identity, PollAnnouncements(self._epoch.id, position), _NEWS_LIMIT
                )
                for announcement in ANNOUNCEMENTS.decode(reply):
                    if announcement.sender == member.signer and announcement.position >= position:
                        await self._hear_in_its_round(announcement)
                        position = announcement.position + 1
                pauses = retry_pauses()
            if position == asked_from:
                await asyncio.sleep(next(pauses))

    async def download(self, announcement: Announcement) -> bytes:
        """The bytes that the author signed for, from it or else from anyone. Tries until cancelled."""
        claim, author = announcement.result, self._epoch.members[announcement.sender].p2p_identity
        assert claim
        others = [peer for peer in self._others() if peer != author]

        async def first_from(sources: list[bytes], head_start: float) -> bytes:
            await asyncio.sleep(head_start)
            in_turn, pauses = itertools.cycle(sources), retry_pauses()
            while True:
                with suppress(PeerError):
                    payload = await self._peers.ask(next(in_turn), GetPayload(claim.digest), claim.size)
                    self._on_download(len(payload))
                    if sha256(payload).digest() == claim.digest:
                        return payload
                await asyncio.sleep(next(pauses))

        # A dead author takes long to time out, so the others are asked meanwhile.
        async with background() as tasks:
            racing = [tasks.start(first_from([author], 0))]
            racing += [tasks.start(first_from(others, 1 + claim.size / _EXPECTED_RATE))] if others else []
            done, _ = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()

    async def ask_around(self, height: int) -> None:
        """Learn of results whose authors we did not hear. Asks until cancelled."""
        for pause in retry_pauses():
            await asyncio.sleep(pause)  # the usual cause is a download that is about to end
            await asyncio.gather(*(self._ask_for_results(peer, height) for peer in self._others()[:3]))

    async def answer(self, request: PollAnnouncements | GetResults) -> bytes:
        if isinstance(request, GetResults):
            return ANNOUNCEMENTS.encode(tuple(a for a in self._payloads if a.height == request.height))

        def news() -> tuple[Announcement, ...]:
            return tuple(said for said in self._said if said.position >= request.position)

        await self._spoke.until(news, NEWS_WAIT_SECONDS)
        return ANNOUNCEMENTS.encode(news())

    def find_payload(self, digest: bytes) -> bytes | None:
        return next(
            (data for a, data in self._payloads.items() if a.result and a.result.digest == digest), None
        )

    def _say(self, announcement: Announcement) -> Announcement:
        signed = self._peers.notary.sign(announcement)
        self._said.append(signed)
        self._epoch.hear(signed)
        self._spoke.notify()
        self._changed.notify()
        return signed

    async def _hear_in_its_round(self, announcement: Announcement) -> None:
        if announcement.kind is not Kind.READY:  # its sender may have seen the round begin before we did
            await self._changed.until(lambda: self._epoch.height >= announcement.height)
        self._hear(announcement)

    def _hear(self, announcement: Announcement) -> None:
        sender = self._epoch.members.get(announcement.sender)
        well_formed = (announcement.kind is Kind.RESULT) == (announcement.result is not None)
        if not sender or not well_formed or not self._peers.notary.verify(announcement, sender.p2p_identity):
            raise PeerError("sent a forged announcement")
        self._epoch.hear(announcement)
        self._changed.notify()

    async def _ask_for_results(self, peer: bytes, height: int) -> None:
        with suppress(PeerError):
            for announcement in ANNOUNCEMENTS.decode(
                await self._peers.ask(peer, GetResults(self._epoch.id, height))
            ):
                if announcement.height == height:
                    self._hear(announcement)

    def _others(self) -> list[bytes]:
        others = [
            member.p2p_identity for member in self._epoch.members.values() if member.signer != self._epoch.me
        ]
        random.shuffle(others)
        return others
