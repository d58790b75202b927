"""Mirrors `node.ballot` and `node.custody`: votes are traded, counted by the real `tally`, and obeyed."""

from dataclasses import replace

from chain_client.protocol.checkpoint_choice import CheckpointId, EpochBoundary, Vote, tally
from tests.simulation.timeline import Signal, Task, retry_pauses

UNTRAINED = b"u" * 32
SILENCE_SECONDS, SAVING_SECONDS = 10, 300
_FETCH_ATTEMPTS = 3


class Election:
    """Owns the tasks that canvass, which end with it."""

    def __init__(self, node):
        self._node, self.is_open = node, True

    @property
    def alive(self):
        return self.is_open and self._node.alive


class Custody:
    def __init__(self, node, disk):
        self._node, self._world, self.disk = node, node.world, disk
        self.lost = False
        self.holds, self.votes, self._heard, self._members = None, {}, {}, {}
        self._changed, self._election = Signal(), Election(node)
        if disk:
            self._vote(max(disk.values(), key=lambda snapshot: (snapshot.epoch, snapshot.step)))

    def observe(self, state):
        if (boundary := EpochBoundary.of(state)).members:
            self._members = {boundary.epochs_done: boundary.members}

    def save(self, shift):
        yield self._world.network.work(self._node.number, 0.5)
        epoch, origin = shift.epoch, EpochBoundary.of(self._node.state).origin
        snapshot = CheckpointId(epoch.number, epoch.step, epoch.rounds_missed, origin, shift.weights)
        self.disk[snapshot.step] = snapshot
        self._vote(snapshot)
        self._world.referee.saved(shift, snapshot)

    def starting_snapshot(self, state):
        """The snapshot, or None for the chain's checkpoint, and whether training was said to be given up."""
        boundary, passed_over = self._boundary(state), []
        while True:
            leader = (yield from self._elect(boundary, passed_over)) if boundary.epochs_done else None
            assert not (leader and boundary.discards(leader, ())), "the owner never rewinds here"
            loses = boundary.loses_training(leader)
            if not loses or self._node.allow_restart:
                if leader is None or (yield from self._obtain(leader)):
                    self.lost = False
                    return leader, loses
                passed_over.append(leader)
                continue
            if not self.lost:
                self.lost = True
                self._world.referee.note(self._node, "searches for lost weights", boundary.steps_done)
            passed_over.clear()
            yield 2

    def final_snapshot(self, state):
        leader = yield from self._elect(self._boundary(state), ())
        is_final = leader and not EpochBoundary.of(state).loses_training(leader)
        return leader if is_final and (yield from self._obtain(leader)) else None

    def stop_electing(self):
        self._election.is_open = False

    def _boundary(self, state):
        boundary = EpochBoundary.of(state)
        return replace(boundary, members=self._members.get(boundary.epochs_done, ()))

    def _vote(self, snapshot):
        self.holds, self.votes[self._node.me.signer] = snapshot, Vote(self._node.me.signer, snapshot)

    def _elect(self, boundary, passed_over):
        awaited = [wallet for wallet in self._node.roster if wallet != self._node.me.signer]
        self._election = Election(self._node)
        for wallet in awaited:
            Task(self._world.timeline, self._election, self._canvass(wallet, boundary, awaited))
        while True:
            votes = [vote for vote in self.votes.values() if vote.snapshot not in passed_over]
            count = tally(boundary, self._node.roster, votes, awaited)
            if count.final:
                self.stop_electing()
                return count.leader
            yield self._changed

    def _canvass(self, wallet, boundary, awaited):
        timeline = self._world.timeline
        began = last_answer = timeline.now
        for pause in retry_pauses():
            if peer := (yield from self._node.reach(self._world.number(wallet))):
                peer.custody.learn(self)
                self.learn(peer.custody)
                if peer.next_vote_epoch >= boundary.epochs_done:
                    break
                last_answer = timeline.now
            if timeline.now > min(last_answer + SILENCE_SECONDS, began + SAVING_SECONDS):
                break
            yield pause
        awaited.remove(wallet)
        self._changed.notify()

    def learn(self, theirs):
        speaker = theirs._node.me.signer
        self._heard[speaker] = theirs.holds
        for voter, vote in theirs.votes.items():
            known = self.votes.get(voter)
            if vote is known or voter == self._node.me.signer or voter not in self._node.roster:
                continue
            if voter == speaker or known is None or vote.snapshot.epoch > known.snapshot.epoch:
                self.votes[voter] = vote
                self._changed.notify()

    def _obtain(self, wanted):
        if wanted not in self.disk.values():
            if not (yield from self._fetch(wanted)):
                return False
            self._world.referee.note(self._node, "snapshots fetched", wanted.step)
        self.disk[wanted.step] = self.holds = wanted
        return True

    def _fetch(self, wanted):
        for attempt in range(_FETCH_ATTEMPTS):
            yield attempt
            holders = [wallet for wallet, snapshot in self._heard.items() if snapshot == wanted]
            holders += [voter for voter, vote in self.votes.items() if vote.snapshot == wanted]
            for holder in dict.fromkeys(holders):
                peer = yield from self._node.reach(self._world.number(holder))
                if peer and any(s.weights_hash == wanted.weights_hash for s in peer.custody.disk.values()):
                    return True
        return False
