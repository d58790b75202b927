"""How long things take under a schedule's faults, and what never arrives."""

from tests.simulation.schedule import ROUND_SECONDS, Trouble

_LOSS = 0.3


class Network:
    def __init__(self, timeline, schedule, source):
        self._timeline, self._schedule, self._source = timeline, schedule, source

    def suffers(self, kind, client):
        return self._schedule.afflicted(kind, client, self._timeline.now)

    def between(self, one, other):
        """The seconds that a request and its reply take, and whether they get through."""
        now, bad = self._timeline.now, False
        for fault in self._schedule.faults:
            if fault.start <= now < fault.end:
                sides = one in fault.clients, other in fault.clients
                if fault.kind is Trouble.PARTITION and sides[0] != sides[1]:
                    return 1.0, False
                bad |= fault.kind is Trouble.BAD_LINKS and any(sides)
        return self._trip(bad, ROUND_SECONDS)

    def to_rpc(self, client):
        if self.suffers(Trouble.BLACKOUT, client):
            return 1.0, False
        return self._trip(self.suffers(Trouble.BAD_RPC, client), 2 * ROUND_SECONDS)

    def witness_delay(self, client):
        is_late = self.suffers(Trouble.LATE_WITNESS, client) and self._source.random() < 0.7
        return self._source.uniform(1, 2) * ROUND_SECONDS if is_late else 0

    def work(self, client, seconds):
        return seconds * self._source.uniform(0.5, 10 if self.suffers(Trouble.SLOW, client) else 1.5)

    def _trip(self, is_bad, longest):
        if not is_bad:
            return self._source.uniform(0.02, 0.2), True
        return longest * self._source.random() ** 2, self._source.random() > _LOSS
