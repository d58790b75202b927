"""One schedule, played from the run's start until it has recovered from its faults."""

import random

from chain_client.protocol.checkpoint_choice import EpochBoundary
from chain_client.protocol.state import RunState
from tests.simulation.chain import Coordinator
from tests.simulation.memo import remembering
from tests.simulation.network import Network
from tests.simulation.node import Node
from tests.simulation.referee import Referee, Violation
from tests.simulation.schedule import Schedule, Trouble
from tests.simulation.timeline import Task, Timeline

RECOVERY_SECONDS = 400
_OPERATOR_PATIENCE = 40


def simulate(seed, trace=None, schedule=None):
    """Returns counts of what happened, or raises `Violation`. The seed draws a schedule if none is given."""
    with remembering():
        return World(schedule or Schedule.of(seed), random.Random(f"weather {seed}"), trace).play()


class World:
    alive = True

    def __init__(self, schedule, source, trace):
        self.schedule, self.source, self.timeline = schedule, source, Timeline()
        self.network = Network(self.timeline, schedule, source)
        self.referee = Referee(self, trace)
        self.chain = Coordinator(self.timeline, schedule, self._publish)
        self.number = {identity.signer: n for n, identity in enumerate(self.chain.identities)}.get
        self.nodes, self._disks = [None] * schedule.clients, [{} for _ in range(schedule.clients)]
        self._has_finished = False

    def play(self):
        referee, schedule = self.referee, self.schedule
        referee.trace(
            f"{schedule.clients} clients, {schedule.cold_start_steps} cold steps, {schedule.config}"
        )
        for number in range(schedule.clients):
            self.timeline.after(self.source.uniform(0, 1), self._start, number)
        for fault in schedule.faults:
            Task(self.timeline, self, self._inflict(fault))
        Task(self.timeline, self, self._operate())
        self.timeline.run(self._is_done, schedule.calm_from + RECOVERY_SECONDS)
        if not self._is_done():
            raise Violation(f"the run had not recovered {RECOVERY_SECONDS} s after the last fault")
        referee.counts[f"schedules with {schedule.clients:2} clients"] += 1
        return referee.counts

    def _is_done(self):
        return self.referee.has_recovered or self._has_finished

    def _publish(self, version):
        state = self.chain.history[version]
        self.referee.observe(state, EpochBoundary.of(state))
        for node in filter(None, self.nodes):
            if node.state:
                node.start(node.read_chain())

    def _start(self, number, allow_restart=False):
        if not self.network.suffers(Trouble.CRASH, number):
            self._kill(number)
            self.nodes[number] = Node(self, number, self._disks[number], allow_restart)

    def _kill(self, number):
        if self.nodes[number]:
            self.nodes[number].alive = False

    def _inflict(self, fault):
        yield fault.start
        self.referee.trace(f"fault begins: {fault.kind} of {fault.clients}, until {fault.end}")
        self.referee.counts[f"faults: {fault.kind}"] += 1
        if fault.kind is Trouble.CRASH:
            for number in fault.clients:
                self._kill(number)
            yield fault.end - fault.start + 0.001
            for number in fault.clients:
                self._start(number)
        elif fault.kind is Trouble.PAUSE and self.chain.execute(self.chain.set_paused(True)):
            yield 1
            while self.chain.state.coordinator.run_state is not RunState.Paused:
                if not self.chain.state.coordinator.pending_pause:
                    return
                yield 0.5
            # A run that is paused at its last step resumes only with more steps.
            size = self.schedule.config["batch_size_end"] * self.source.choice([1, 2])
            start = self.source.randint(1, size)
            self.chain.execute(
                self.chain.update(total_steps=1000, batch_size_start=start, batch_size_end=size)
            )
            yield max(fault.end - self.timeline.now, 0)
            self.chain.execute(self.chain.set_paused(False))

    def _operate(self):
        """The one human act: when the weights are gone for good, start again with --allow-restart."""
        yield self.schedule.calm_from + 1
        lost_for = 0
        while True:
            yield 1
            if all(node.outcome is not None for node in self.nodes):
                return self._finish()
            lost_for = lost_for + 1 if any(node.custody.lost for node in self.nodes) else 0
            if lost_for > _OPERATOR_PATIENCE and (lost := [node for node in self.nodes if node.custody.lost]):
                self.referee.check_loss_is_real()
                self.referee.note(lost[0], "restarts with --allow-restart")
                for node in self.nodes:
                    self._start(node.number, allow_restart=True)
                lost_for = 0

    def _finish(self):
        snapshots = [node.outcome for node in self.nodes if node.outcome]
        self.referee.finished(snapshots)
        if not snapshots:
            self.referee.check_loss_is_real()
        self.referee.counts["runs finished" if snapshots else "runs finished without weights"] += 1
        self._has_finished = True
