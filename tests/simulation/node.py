"""Mirrors `node.node`, `node.presence` and `node.postman`: one client process, from start to death."""

from collections import deque

from chain_client.protocol.checkpoint_choice import EpochBoundary
from chain_client.protocol.epoch import Epoch
from chain_client.protocol.liveness import join_is_due, tick_could_hurt, tick_time
from chain_client.protocol.state import RunState
from tests.simulation.chain import GENESIS
from tests.simulation.custody import UNTRAINED, Custody
from tests.simulation.shift import Shift
from tests.simulation.timeline import Signal, Task

_RESEND_SECONDS = 3

_GRACE_SECONDS = 2


class Node:
    def __init__(self, world, number, disk, allow_restart):
        self.world, self.number, self.allow_restart = world, number, allow_restart
        self.me = world.chain.identities[number]
        self.alive, self.batches_started = True, 0
        self.state, self.roster, self._version = None, [], -1
        self.changed = Signal()
        self.waiting, self.serving = deque(), deque(maxlen=2)
        self.custody = Custody(self, disk)
        self.outcome = None  # once the run has finished: its final snapshot, or False
        self._prepared, self._has_loaded = None, False
        self.start(self._come_up())

    def start(self, steps):
        return Task(self.world.timeline, self, steps)

    def _come_up(self):
        yield from self.read_chain()
        for steps in (self._keep_ticking(), self._keep_joining(), self._work()):
            self.start(steps)

    # Peers and the chain

    def reach(self, number):
        """The peer's process, if a request gets to it and is admitted."""
        seconds, arrives = self.world.network.between(self.number, number)
        yield seconds
        peer = self.world.nodes[number]
        is_up = peer and peer.alive and peer is not self
        return peer if arrives and is_up and self.me.signer in peer.roster else None

    def read_chain(self):
        """The reply may be stale when it arrives. One that is lost is made up for by a later reading."""
        while True:
            version = len(self.world.chain.history) - 1
            seconds, arrives = self.world.network.to_rpc(self.number)
            yield seconds
            if version <= self._version:
                return
            if arrives:
                self._version = version
                return self._observe(self.world.chain.history[version])
            yield _RESEND_SECONDS

    def post(self, instruction, on_landing=None, delay=0):
        """Once it has left, a transaction lands even if its sender has died or changed its mind."""

        def land():
            if self.world.chain.execute(instruction) and on_landing:
                on_landing()

        while True:
            seconds, arrives = self.world.network.to_rpc(self.number)
            if arrives:
                self.world.timeline.after(seconds + delay, land)
                yield seconds + delay + 0.5
                return
            yield _RESEND_SECONDS

    def _observe(self, state):
        epoch = state.coordinator.epoch_state
        for shift in self.waiting:
            shift.observe(state)
        is_new = not self.serving or self.serving[-1].epoch.id != epoch.start_timestamp
        if (
            state.coordinator.run_state.in_epoch
            and is_new
            and any(client.id == self.me for client in epoch.clients)
        ):
            restarted = self.state is None and state.coordinator.run_state.in_round
            shift = Shift(self, Epoch(self.me.signer, state, restarted=restarted))
            self.waiting.append(shift)
            self.serving.append(shift)
        self.custody.observe(state)
        self.state, self.roster = state, [client.id.signer for client in state.clients_state.clients]
        self.boundary, self._tick_at = EpochBoundary.of(state), tick_time(state, self.me.signer)
        self.changed.notify()

    def _keep_ticking(self):
        while True:
            yield from self.changed.until(lambda: self._tick_at is not None)
            early = self._tick_at - GENESIS - self.world.timeline.now
            grace = _GRACE_SECONDS if tick_could_hurt(self.state, self.me.signer) else 0
            if early <= -grace and not self._is_busy():
                yield from self.post(self.world.chain.tick(self.number))
            yield min(early + 0.001, 1) if early > 0 else 0.5

    def _is_busy(self):
        if self.state.coordinator.run_state is RunState.Cooldown:
            return bool(self.waiting)
        return any(shift.is_busy for shift in self.waiting if not shift.epoch.over)

    def _keep_joining(self):
        def is_due():
            is_willing = not self.custody.lost and (self._has_loaded or not self._can_prepare())
            return is_willing and join_is_due(self.state, self.me)

        while True:
            yield from self.changed.until(is_due)
            yield from self.post(self.world.chain.join(self.number))
            yield 1

    # Working

    @property
    def next_vote_epoch(self):
        return self.waiting[0].epoch.number if self.waiting else self.boundary.epochs_done

    @property
    def _is_finished(self):
        return self.state.coordinator.run_state is RunState.Finished

    def _need(self):
        return self.boundary, self.state.coordinator.config, self._is_finished

    def _can_prepare(self):
        if self.state.coordinator.run_state.in_epoch:
            return bool(self.waiting)
        return self.boundary.epochs_done == 0 or self.me.signer in self.roster

    def _work(self):
        while self.waiting or not self._is_finished:
            shift, need = self.waiting[0] if self.waiting else None, self._need()
            is_prepared = self._prepared and self._prepared[0] == need
            if shift and (shift.weights or shift.epoch.over):
                yield from self._conclude(shift)
            elif not self._can_prepare() or (is_prepared and not shift):
                yield self.changed
            elif is_prepared:
                _, snapshot, gave_up = self._prepared
                shift.begin(snapshot.weights_hash if snapshot else UNTRAINED)
                self.world.referee.began(shift, snapshot, gave_up)
            else:
                self._prepared, preparing = None, self.start(self._prepare())
                while not self._prepared and self._need() == need:
                    yield self.changed
                preparing.cancel()
                self.custody.stop_electing()
        self.outcome = (yield from self.custody.final_snapshot(self.state)) or False

    def _prepare(self):
        need = self._need()
        found = yield from self.custody.starting_snapshot(self.state)
        yield self.world.network.work(self.number, 0.5)
        self._prepared, self._has_loaded = (need, *found), True
        self.changed.notify()

    def _conclude(self, shift):
        yield from self.changed.until(lambda: shift.ended)
        if shift.weights and shift.epoch.has_weights and shift.epoch.height >= 0:
            yield from self.custody.save(shift)
        self.world.referee.concluded(shift)
        self.waiting.popleft()
        self._prepared = None
        self.changed.notify()
