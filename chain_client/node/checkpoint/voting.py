"""Trading signed votes for snapshots with the rest of the roster, until the count is certain."""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from chain_client.concurrency import Signal, background
from chain_client.node.status import RunStateCache
from chain_client.protocol.checkpoint_choice import CheckpointId, EpochBoundary, Vote, tally
from chain_client.swarm.messages import CHECKPOINT_STATUS, CheckpointStatus
from chain_client.swarm.peers import Peers, retry_pauses
from chain_client.swarm.transport import PeerError

SILENCE_SECONDS = 10.0  # after which a peer is taken to be gone
SAVING_SECONDS = 300.0  # after which we stop waiting for a peer that says it has yet to vote


class CheckpointVoting:
    """`next_vote_epoch` gives the first epoch that this client may still vote on."""

    def __init__(
        self, me: bytes, view: RunStateCache, peers: Peers, next_vote_epoch: Callable[[], int]
    ) -> None:
        self.me, self._view, self._peers, self._next_vote_epoch = me, view, peers, next_vote_epoch
        self.holds: CheckpointId | None = None
        self._votes: dict[bytes, Vote] = {}  # each wallet's latest
        self._heard: dict[bytes, CheckpointStatus] = {}  # by peer key
        self._told: dict[bytes, CheckpointId | None] = {}
        self._changed = Signal()

    def vote(self, snapshot: CheckpointId) -> None:
        self.holds = snapshot
        self._votes[self.me] = self._peers.notary.sign(Vote(self.me, snapshot))

    def has_vote_for(self, snapshot: CheckpointId) -> bool:
        return any(vote.snapshot == snapshot for vote in self._votes.values())

    def holders(self, snapshot: CheckpointId) -> list[bytes]:
        """Peer keys: those who say that they hold it, and those who did when they voted."""
        claimed = [peer for peer, holdings in self._heard.items() if holdings.holds == snapshot]
        voted = [
            self._view.roster[v.voter]
            for v in self._votes.values()
            if v.snapshot == snapshot and v.voter != self.me
        ]
        return list(dict.fromkeys([*claimed, *voted]))

    def answer(self, peer: bytes, theirs: CheckpointStatus) -> bytes:
        self._learn(peer, theirs)
        self._told[peer] = self.holds
        return CHECKPOINT_STATUS.encode(self._holdings())

    async def elect(
        self, boundary: EpochBoundary, passed_over: Collection[CheckpointId] = ()
    ) -> CheckpointId | None:
        """The newest snapshot that most voters signed, or None if nobody in reach has any."""
        awaited = self._view.roster.keys() - {self.me}

        async def canvass(wallet: bytes) -> None:
            began = last_answer = time.monotonic()
            for pause in retry_pauses():
                with suppress(PeerError):
                    if (await self._trade(self._view.roster[wallet])).next_vote_epoch >= boundary.epochs_done:
                        break
                    last_answer = time.monotonic()
                if time.monotonic() > min(last_answer + SILENCE_SECONDS, began + SAVING_SECONDS):
                    break
                await asyncio.sleep(pause)
            awaited.discard(wallet)
            self._changed.notify()

        async with background(*map(canvass, awaited)):
            while True:
                votes = [vote for vote in self._votes.values() if vote.snapshot not in passed_over]
                count = tally(boundary, list(self._view.roster), votes, awaited)
                if count.final:
                    return count.leader
                await self._changed.wait()

    async def spread(self, wallets: Collection[bytes], seconds: float) -> bool:
        """Wait until each of them holds our snapshot and knows that we do. False if time ran out."""

        def is_done(peer: bytes) -> bool:
            return peer in self._heard and self._heard[peer].holds == self.holds == self._told.get(peer)

        async def remind(peer: bytes) -> None:
            for pause in retry_pauses(1.0):
                if is_done(peer):
                    return
                with suppress(PeerError):
                    await self._trade(peer)
                await asyncio.sleep(pause)

        peers = {self._view.roster[wallet] for wallet in wallets} - {self._peers.key}
        async with background(*map(remind, peers)):
            return await self._changed.until(lambda: all(map(is_done, peers)), seconds)

    async def _trade(self, peer: bytes) -> CheckpointStatus:
        mine = self._holdings()
        theirs = CHECKPOINT_STATUS.decode(await self._peers.ask(peer, mine))
        self._told[peer] = mine.holds
        self._learn(peer, theirs)
        return theirs

    def _holdings(self) -> CheckpointStatus:
        return CheckpointStatus(self._next_vote_epoch(), self.holds, tuple(self._votes.values()))

    def _learn(self, peer: bytes, holdings: CheckpointStatus) -> None:
        self._heard[peer] = CheckpointStatus(holdings.next_vote_epoch, holdings.holds, ())
        for vote in holdings.votes:
            key, known = self._view.roster.get(vote.voter), self._votes.get(vote.voter)
            if key is None or vote == known or vote.voter == self.me:
                continue
            # A voter speaks for itself. Anyone else can only tell us of a later vote.
            is_news = key == peer or known is None or vote.snapshot.epoch > known.snapshot.epoch
            if is_news and self._peers.notary.verify(vote, key):
                self._votes[vote.voter] = vote
        self._changed.notify()
