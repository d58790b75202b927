"""Mirrors `swarm.exchange`: each member's news is pulled in order, and results from whoever has them."""

from dataclasses import replace
from hashlib import sha256
from typing import NamedTuple

from chain_client.protocol.announcements import Kind, ResultClaim
from tests.simulation.timeline import Signal, Task, retry_pauses


class Payload(NamedTuple):
    commitment: bytes
    trainer_nonce: int
    well_formed: bool = True

    @property
    def claim(self):
        return ResultClaim(self.commitment, sha256(repr(self).encode()).digest(), 1)


class Exchange:
    def __init__(self, shift):
        self._shift, self._node, self._world, self.epoch = shift, shift.node, shift.node.world, shift.epoch
        self._others = [self._world.number(key) for key in self.epoch.members if key != self.epoch.me]
        self.said, self.payloads = [], {}
        self.twins = {}  # an equivocator's second result and its payload, by its first
        self._listening = {member: Signal() for member in self._others}
        self._advanced = Signal()
        for member in self._others:
            Task(self._world.timeline, shift, self._listen(member))

    def announce(self, height, kind):
        self._say(self.epoch.announcement(height, kind))

    def publish(self, height, payload, twin=None):
        announcement = self.epoch.announcement(height, Kind.RESULT, payload.claim)
        if twin:
            self.twins[announcement] = replace(announcement, result=twin.claim), twin
        self._say(announcement)
        self.keep(announcement, payload)

    def keep(self, announcement, payload):
        self.payloads[announcement] = payload
        self.epoch.received(announcement, payload.trainer_nonce)

    def begin_round(self):
        oldest = min(self.epoch.rounds, default=0)
        self.said = [announcement for announcement in self.said if announcement.height >= oldest]
        self.payloads = {result: data for result, data in self.payloads.items() if result.height >= oldest}
        self._advanced.notify()

    def download(self, announcement):
        for pause in retry_pauses():
            for source in (self._world.number(announcement.sender), *self._sample(2)):
                theirs = yield from self._reach(source)
                if theirs and (payload := theirs.find(announcement)):
                    return payload
            yield pause

    def find(self, announcement):
        return self.payloads.get(announcement) or dict(self.twins.values()).get(announcement)

    def ask_around(self, height):
        for pause in retry_pauses():
            yield pause
            for source in self._sample(3):
                Task(self._world.timeline, self._shift, self._ask_for_results(source, height))
            yield 0.2

    def _ask_for_results(self, source, height):
        if theirs := (yield from self._reach(source)):
            for announcement in [result for result in theirs.payloads if result.height == height]:
                self._hear(announcement)

    def _listen(self, member):
        """In place of a long poll, the speaker wakes us when there is something to ask for."""
        position = 0
        while True:
            known = self._of(member)
            if not (known and any(said.position >= position for said in known.said)):
                yield self._listening[member]
            elif theirs := (yield from self._reach(member)):
                for said in list(theirs.said):
                    if said.position < position:
                        continue
                    while said.kind is not Kind.READY and self.epoch.height < said.height:
                        yield self._advanced
                    is_deceived = self._node.number % 2 and said in theirs.twins
                    self._hear(theirs.twins[said][0] if is_deceived else said)
                    position = said.position + 1
            else:
                yield 0.5

    def _say(self, announcement):
        self.said.append(announcement)
        self._hear(announcement)
        for member in self._others:
            if theirs := self._of(member):
                theirs._listening[self._node.number].notify()

    def _hear(self, announcement):
        self.epoch.hear(announcement)
        self._world.referee.heard(self._shift, announcement)
        self._shift.changed.notify()

    def _reach(self, member):
        return self._of(member) if (yield from self._node.reach(member)) else None

    def _of(self, member):
        node = self._world.nodes[member]
        shifts = node.serving if node and node.alive else ()
        return next((shift.exchange for shift in shifts if shift.epoch.id == self.epoch.id), None)

    def _sample(self, size):
        return self._world.source.sample(self._others, min(size, len(self._others)))
