"""Mirrors `node.shift`: a task for each duty of the real `Epoch`, for as long as that duty is due."""

from functools import partial
from hashlib import sha256

from chain_client.protocol import duties
from chain_client.protocol.bloom import random_keys
from tests.simulation.exchange import Exchange, Payload
from tests.simulation.schedule import Trouble
from tests.simulation.timeline import Signal, Task

CATCH_UP_SECONDS = 20
_REACTION_SECONDS = 0.05


def digest(*parts):
    return sha256(repr(parts).encode()).digest()


class Shift:
    def __init__(self, node, epoch):
        self.node, self.epoch, self._world = node, epoch, node.world
        self.weights = None  # a running hash of what was really applied, apart from the epoch's own lineage
        self.ended = self.complained = False
        self.changed = Signal()
        self.exchange = Exchange(self)
        self._tasks = {}
        for steps in (self._keep_reconciling(), self._finish()):
            Task(self._world.timeline, self, steps)

    @property
    def alive(self):
        return self.node.alive and not self.ended

    @property
    def is_busy(self):
        if self.epoch.height < 0:
            return self.weights is None
        precious = duties.Train | duties.Apply | duties.SendWitness
        return any(isinstance(duty, precious) and not task.done for duty, task in self._tasks.items())

    def observe(self, state):
        height = self.epoch.height
        self.epoch.observe(state)
        if self.epoch.height > height:
            self.exchange.begin_round()
        self._reconcile()
        self.node.changed.notify()

    def begin(self, weights):
        self.weights = weights
        self.epoch.loaded(weights)
        self.changed.notify()

    def _keep_reconciling(self):
        while True:
            self._reconcile()
            yield self.changed
            yield _REACTION_SECONDS

    def _finish(self):
        epoch, timeline = self.epoch, self._world.timeline
        yield from self.node.changed.until(lambda: epoch.over)
        deadline = timeline.now + CATCH_UP_SECONDS
        while epoch.has_weights and not epoch.caught_up:
            if timeline.now > deadline and not any(isinstance(duty, duties.Apply) for duty in self._tasks):
                self._complain(f"nobody sent the results of round {epoch.applied}")
                break
            yield 0.25
        self.ended = True
        self.node.changed.notify()

    def _complain(self, reason):
        self.complained = True
        self._world.referee.note(self.node, "complaints", reason)

    def _reconcile(self):
        if self.ended:
            return
        if self.epoch.out_of_step and not self.complained:
            self._complain(f"out of step: {self.epoch.out_of_step}")
        due = dict.fromkeys(self.epoch.due())
        for duty in [duty for duty in self._tasks if duty not in due]:
            self._tasks.pop(duty).cancel()
        for duty in due:
            if duty not in self._tasks:
                self._tasks[duty] = Task(self._world.timeline, self, self._carry_out(duty))

    def _carry_out(self, duty):
        node, chain = self.node, self._world.chain
        match duty:
            case duties.Announce():
                self.exchange.announce(duty.height, duty.kind)
            case duties.Train():
                yield from self._train(duty)
            case duties.Fetch():
                payload = yield from self.exchange.download(duty.announcement)
                if payload.well_formed:
                    self.exchange.keep(duty.announcement, payload)
                else:
                    self.epoch.refused(duty.announcement)
            case duties.QueryMissingResults():
                self._world.referee.asking_around(self, duty)
                yield from self.exchange.ask_around(duty.height)
            case duties.Apply():
                yield from self._apply(duty)
            case duties.SendWarmupWitness():
                yield from node.post(chain.warmup_witness(node.number, self._witness()))
            case duties.SendWitness():
                landed = partial(self._world.referee.witnessed, node, self.epoch.step)
                delay = self._world.network.witness_delay(node.number)
                yield from node.post(chain.witness(node.number, self._witness()), landed, delay)
            case duties.SendHealthCheck():
                landed = partial(self._world.referee.accused, node, duty)
                yield from node.post(chain.health_check(node.number, duty), landed)
        self.changed.notify()

    def _train(self, duty):
        node, world = self.node, self._world
        nonce, node.batches_started = node.batches_started, node.batches_started + 1
        yield world.network.work(node.number, 1.0)
        payload, twin = Payload(digest(self.weights, duty.step, duty.batch, nonce), nonce), None
        world.referee.publishing(self, duty, payload)
        if world.network.suffers(Trouble.EQUIVOCATION, node.number):
            twins = [
                payload._replace(commitment=digest(payload)),
                payload._replace(trainer_nonce=0 if nonce else 1),  # which the commitment does not cover
                payload._replace(well_formed=False),
            ]
            twin = world.source.choice(twins)
            world.referee.equivocating(self, duty, payload, twin)
        self.exchange.publish(duty.height, payload, twin)

    def _apply(self, duty):
        commitments = [self.exchange.payloads[result].commitment for result in duty.results]
        yield self._world.network.work(self.node.number, 0.2)
        self.weights = digest(self.weights, duty.rate, sorted(commitments))
        self._world.referee.applied(self, duty, commitments)
        self.epoch.did_apply(duty)

    def _witness(self):
        return self.epoch.witness(random_keys(self._world.source), random_keys(self._world.source))
