"""The invariants. The referee sees every client's true weights, and trusts none of the rules under test."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.simulation.schedule import Trouble

_AFTERMATH = 35  # seconds for which a fault can still be felt: a late message, a catch-up, a peer's silence


class Violation(AssertionError):
    pass


@dataclass
class EpochRecord:
    number: int
    began: float
    starts: dict = field(default_factory=dict)  # weights, by client
    results: dict = field(default_factory=dict)  # by height: what was applied, as first seen
    weights: dict = field(default_factory=dict)  # by wallet and height
    published: dict = field(default_factory=lambda: defaultdict(set))  # by height: payloads' claims
    forked: dict = field(default_factory=lambda: defaultdict(set))  # by height: commitments with two nonces
    saved: dict = field(default_factory=dict)  # by client: its snapshot, and whether it had complained
    survivors: list = field(default_factory=list)  # shifts that held weights from its start to its end
    perfect: Counter = field(default_factory=Counter)  # by height and weights: who applied every batch
    stayed: tuple = ()  # wallets
    height: int = 0
    last_seen: float = 0.0  # when it was last under way


class Referee:
    def __init__(self, world, trace):
        self._world, self._schedule, self._trace = world, world.schedule, trace
        self.counts, self.epochs = Counter(), {}
        self.has_recovered = False
        self._claims = defaultdict(lambda: defaultdict(dict))  # true weights, by listener, height and speaker
        self._liars = {f.clients[0] for f in self._schedule.faults if f.kind is Trouble.EQUIVOCATION}

    def note(self, node, what, detail=""):
        self.counts[what] += 1
        self.trace(f"client {node.number}: {what}: {detail}")

    def trace(self, line):
        if self._trace:
            self._trace(f"{self._world.timeline.now:7.2f}  {line}")

    def observe(self, state, boundary):
        coordinator, epoch, now = state.coordinator, state.coordinator.epoch_state, self._world.timeline.now
        record = self.epochs.setdefault(epoch.start_timestamp, EpochRecord(coordinator.progress.epoch, now))
        record.stayed = boundary.members or record.stayed
        if coordinator.run_state.in_round:
            record.height, record.last_seen = epoch.current_round.height, now
        members = [self._world.number(client.id.signer) for client in epoch.clients]
        self.trace(
            f"chain: {coordinator.run_state}, epoch {coordinator.progress.epoch}, step "
            f"{coordinator.progress.step}, height {epoch.current_round.height}, members {members}, "
            f"witnesses at {[witness.proof.index for witness in epoch.current_round.witnesses]}"
        )

    def witnessed(self, node, step):
        if step != self._world.chain.state.coordinator.progress.step:
            self.note(node, "witnesses that landed in a later round", step)

    def accused(self, node, duty):
        self.note(node, "accusations", self._world.number(duty.client.signer))
        if not self._schedule.is_disturbed(0, self._world.timeline.now) and not self._liars:
            raise Violation("a client was dropped although nothing had gone wrong")

    def equivocating(self, shift, duty, payload, twin):
        self.note(shift.node, "equivocations", duty.step)
        self.epochs[shift.epoch.id].published[duty.height].add(twin.claim)
        if twin.trainer_nonce != payload.trainer_nonce:
            self.epochs[shift.epoch.id].forked[duty.height].add(payload.commitment)

    # Clients that apply a step apply the same results, at the same rate.

    def applied(self, shift, duty, commitments):
        record, epoch = self.epochs[shift.epoch.id], shift.epoch
        record.weights[epoch.me, duty.height + 2] = shift.weights
        self.note(shift.node, "steps applied", f"{duty.step - 2}, {len(commitments)} results")
        self.counts["batches untrained"] += len(duty.untrained)
        self.counts["steps applied late, catching up"] += duty.height < epoch.height - 2
        rate, first = record.results.setdefault(duty.height, (duty.rate, set(commitments)))
        # The one exception: the chain elects commitments, and a commitment does not cover the trainer nonce.
        if rate != duty.rate or (first ^ set(commitments)) - record.forked[duty.height]:
            raise Violation(f"two clients applied different results for step {duty.step - 2}")
        if first != set(commitments):
            self.note(shift.node, "splits by equivocation", duty.step - 2)
        if commitments and not duty.untrained and record.began > self._schedule.calm_from:
            record.perfect[duty.height, shift.weights] += 1
            self.has_recovered |= record.perfect[duty.height, shift.weights] == self._schedule.clients

    def asking_around(self, shift, duty):
        self.note(shift.node, "searches for a missed result", duty.height)
        held = {result.result for result in shift.exchange.payloads}
        is_due = duty in shift.epoch.due()
        if is_due and self.epochs[shift.epoch.id].published[duty.height] <= held:
            raise Violation(f"client {shift.node.number} waits for a result that nobody published")

    # Nobody publishes from weights that it has heard most members contradict.

    def heard(self, shift, announcement):
        if announcement.lineage and announcement.height in shift.epoch.rounds:
            speaker, height = announcement.sender, announcement.height
            self._claims[shift][height][speaker] = self.epochs[shift.epoch.id].weights[speaker, height]

    def publishing(self, shift, duty, payload):
        record, epoch = self.epochs[shift.epoch.id], shift.epoch
        self.note(shift.node, "results published", duty.step)
        record.published[duty.height].add(payload.claim)
        for height in {duty.height - 1, duty.height} & epoch.rounds.keys():
            members, claims = epoch.rounds[height].members, self._claims[shift][height]
            votes = Counter(claims[member.signer] for member in members if member.signer in claims)
            del votes[record.weights[epoch.me, height]]
            if 2 * max(votes.values(), default=0) > len(members) and not epoch.out_of_step:
                raise Violation(f"client {shift.node.number} trained step {duty.step} on outvoted weights")

    # An epoch starts from one model, the newest, or somebody says that it does not.

    def began(self, shift, snapshot, gave_up):
        record, node = self.epochs[shift.epoch.id], shift.node
        record.weights |= {(shift.epoch.me, height): shift.weights for height in (0, 1)}
        record.starts[node.number] = shift.weights
        self.note(node, "epochs begun", f"from {shift.weights.hex()[:6]}")
        trained = [other for other in self.epochs.values() if other.number < record.number and other.results]
        if gave_up:
            self.note(node, "starts that gave up training")
        elif trained:
            self._check_nothing_is_lost(trained[-1], snapshot)
        if self._was_calm_since(trained[-1] if trained else record):
            self._check_agreement(record.starts.values(), f"epoch {record.number} began")
            if trained:
                self._check_the_best_won(trained[-1], snapshot)
                self.counts["starts that mended a split"] += self._is_split(trained[-1])
        elif len(set(record.starts.values())) > 1:
            self.note(node, "split starts, during faults")

    def saved(self, shift, snapshot):
        self.epochs[shift.epoch.id].saved[shift.node.number] = snapshot, shift.complained
        detail = f"{snapshot.weights_hash.hex()[:6]}, {snapshot.rounds_missed} rounds missed"
        self.note(shift.node, "snapshots saved", detail)

    def concluded(self, shift):
        if "different weights" in (shift.epoch.out_of_step or ""):
            self.note(shift.node, "clients outvoted")
        elif shift.weights and shift.epoch.applied:
            self.counts["snapshots saved at a dead end"] += shift.epoch.has_weights and bool(
                shift.epoch.out_of_step
            )
            self.epochs[shift.epoch.id].survivors.append(shift)

    def finished(self, snapshots):
        trained = [record for record in self.epochs.values() if record.results]
        for snapshot in snapshots if trained else ():
            self._check_nothing_is_lost(trained[-1], snapshot)
        if trained and self._was_calm_since(trained[-1]):
            self._check_agreement([snapshot.weights_hash for snapshot in snapshots], "the run ended")

    def _was_calm_since(self, record):
        return not self._schedule.is_disturbed(record.last_seen - _AFTERMATH, self._world.timeline.now)

    def _check_agreement(self, weights, when):
        if len(set(weights)) > 1:
            raise Violation(f"{when} with different weights, although every client could reach every other")

    def _is_split(self, record):
        by_height = {(height, weights) for (_, height), weights in record.weights.items()}
        return len(by_height) > len({height for height, _ in by_height})

    def _check_nothing_is_lost(self, last, snapshot):
        if snapshot is None or snapshot.epoch < last.number:
            raise Violation(f"the training of epoch {last.number} was lost in silence")
        if snapshot.epoch == last.number and last.height - 1 - snapshot.rounds_missed < len(last.results):
            if (snapshot, False) in last.saved.values():
                raise Violation(f"the last steps of epoch {last.number} were lost in silence")
            self.counts["starts from a snapshot that fell short"] += 1

    def _check_the_best_won(self, last, snapshot):
        for client, (other, complained) in last.saved.items():
            stayed = self._world.chain.identities[client].signer in last.stayed
            is_rival = snapshot and snapshot.epoch == other.epoch and stayed and not complained
            if is_rival and other.rounds_missed < snapshot.rounds_missed:
                raise Violation(f"client {client} had all of epoch {last.number}, and less was elected")

    # A run waits for lost weights only if they died with every process that had them.

    def check_loss_is_real(self):
        records = list(self.epochs.values())
        last_long = max((n for n, record in enumerate(records) if record.height >= 2), default=0)
        if any(record.saved for record in records[last_long:]):
            raise Violation("the weights are taken for lost, although a client in reach has saved them")
        trained = [record for record in self.epochs.values() if record.results]
        for shift in trained[-1].survivors if trained else ():
            if shift.epoch.applied == len(trained[-1].results) and not trained[-1].saved:
                raise Violation(f"client {shift.node.number} had the newest weights, and threw them away")
