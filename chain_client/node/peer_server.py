"""Whom the node serves, and which of its parts answers each request."""

from collections import deque

from chain_client.node.checkpoint.manager import CheckpointManager
from chain_client.node.checkpoint.voting import CheckpointVoting
from chain_client.node.status import RunStateCache
from chain_client.swarm import messages
from chain_client.swarm.exchange import Exchange
from chain_client.swarm.transport import PeerError


class PeerServer:
    ballot: CheckpointVoting
    custody: CheckpointManager

    def __init__(self, view: RunStateCache, owner: bytes) -> None:
        self._view, self._owner = view, owner
        self.exchanges: deque[Exchange] = deque(maxlen=2)  # a slower peer may still be in the epoch before

    def admits(self, peer: bytes) -> bool:
        """The owner has no peer key on chain, and comes with its wallet's."""
        return peer == self._owner or peer in self._view.roster.values()

    async def answer(self, peer: bytes, request: messages.Request) -> bytes:
        match request:
            case messages.PollAnnouncements() | messages.GetResults():
                for exchange in self.exchanges:
                    if exchange.epoch_id == request.epoch:
                        return await exchange.answer(request)
            case messages.GetPayload():
                for exchange in reversed(self.exchanges):
                    if payload := exchange.find_payload(request.digest):
                        return payload
            case messages.CheckpointStatus():
                return self.ballot.answer(peer, request)
            case messages.GetFileList() | messages.GetPiece():
                return await self.custody.answer(request)
        raise PeerError("asked for something that we do not have")
