"""Exchanging signed votes for checkpoints with the run's other clients, until the winner is certain."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress

from chain_client.concurrency import Signal, background, now
from chain_client.node.status import RunStateCache
from chain_client.protocol.checkpoint_choice import CheckpointId, EpochBoundary, Vote, tally
from chain_client.swarm.messages import CHECKPOINT_STATUS, CheckpointStatus
from chain_client.swarm.peers import Peers, peer_backoff
from chain_client.swarm.transport import PeerError

SILENCE_SECONDS = 10.0  # after which a peer is taken to be gone
SAVING_SECONDS = 300.0  # after which we stop waiting for a peer that says it has yet to vote


class CheckpointVoting:
    """`next_vote_epoch` gives the first epoch that this client may still vote on."""

    def __init__(
        self, me: bytes, latest: RunStateCache, peers: Peers, next_vote_epoch: Callable[[], int]
    ) -> None:
        self.me, self._latest, self._peers, self._next_vote_epoch = me, latest, peers, next_vote_epoch
        self.holds: CheckpointId | None = None
        self._votes: dict[bytes, Vote] = {}  # each wallet's latest
        self._received: dict[bytes, CheckpointStatus] = {}  # by peer key
        self._sent: dict[bytes, CheckpointId | None] = {}
        self._changed = Signal()

    def vote(self, checkpoint: CheckpointId) -> None:
        self.holds = checkpoint
        self._votes[self.me] = self._peers.signer.sign(Vote(self.me, checkpoint))

    def has_vote_for(self, checkpoint: CheckpointId) -> bool:
        return any(vote.checkpoint == checkpoint for vote in self._votes.values())

    def holders(self, checkpoint: CheckpointId) -> list[bytes]:
        """Peer keys: those who say that they hold it, and those who did when they voted."""
        claimed = [peer for peer, status in self._received.items() if status.holds == checkpoint]
        voted = [
            self._latest.roster[v.voter]
            for v in self._votes.values()
            if v.checkpoint == checkpoint and v.voter != self.me
        ]
        return list(dict.fromkeys([*claimed, *voted]))

    def answer(self, peer: bytes, theirs: CheckpointStatus) -> bytes:
        self._learn(peer, theirs)
        self._sent[peer] = self.holds
        return CHECKPOINT_STATUS.encode(self._status())

    async def elect(
        self, boundary: EpochBoundary, unavailable: Collection[CheckpointId] = ()
    ) -> CheckpointId | None:
        """The newest checkpoint that most voters signed, or None if no reachable peer has any."""
        awaited = [wallet for wallet in self._latest.roster if wallet != self.me]

        async def poll_peer(wallet: bytes) -> None:
            began = last_answer = now()
            for pause in peer_backoff():
                with suppress(PeerError):
                    if (
                        await self._exchange_status(self._latest.roster[wallet])
                    ).next_vote_epoch >= boundary.epochs_done:
                        break
                    last_answer = now()
                if now() > min(last_answer + SILENCE_SECONDS, began + SAVING_SECONDS):
                    break
                await asyncio.sleep(pause)
            awaited.remove(wallet)
            self._changed.notify()

        async with background(*map(poll_peer, awaited)):
            while True:
                votes = [vote for vote in self._votes.values() if vote.checkpoint not in unavailable]
                count = tally(boundary, list(self._latest.roster), votes, awaited)
                if count.final:
                    return count.leader
                await self._changed.wait()

    async def seed_until_synced(self, wallets: Collection[bytes], seconds: float) -> bool:
        """Wait until each of `wallets` holds our checkpoint and knows that we do. False if time ran out."""

        def is_done(peer: bytes) -> bool:
            return peer in self._received and self._received[peer].holds == self.holds == self._sent.get(peer)

        async def remind(peer: bytes) -> None:
            for pause in peer_backoff(1.0):
                if is_done(peer):
                    return
                with suppress(PeerError):
                    await self._exchange_status(peer)
                await asyncio.sleep(pause)

        peers = dict.fromkeys(self._latest.roster[wallet] for wallet in wallets)
        peers.pop(self._peers.key, None)
        async with background(*map(remind, peers)):
            return await self._changed.until(lambda: all(map(is_done, peers)), seconds)

    async def _exchange_status(self, peer: bytes) -> CheckpointStatus:
        mine = self._status()
        theirs = CHECKPOINT_STATUS.decode(await self._peers.ask(peer, mine))
        self._sent[peer] = mine.holds
        self._learn(peer, theirs)
        return theirs

    def _status(self) -> CheckpointStatus:
        return CheckpointStatus(self._next_vote_epoch(), self.holds, tuple(self._votes.values()))

    def _learn(self, peer: bytes, status: CheckpointStatus) -> None:
        self._received[peer] = CheckpointStatus(status.next_vote_epoch, status.holds, ())
        for vote in status.votes:
            key, known = self._latest.roster.get(vote.voter), self._votes.get(vote.voter)
            if key is None or vote == known or vote.voter == self.me:
                continue
            # A voter may change its own vote. Anyone else can only pass on a later one.
            is_newer = key == peer or known is None or vote.checkpoint.epoch > known.checkpoint.epoch
            if is_newer and self._peers.signer.verify(vote, key):
                self._votes[vote.voter] = vote
        self._changed.notify()
