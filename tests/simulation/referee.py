"""The invariants. The referee sees every client's true weights, and trusts none of the rules under test."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from chain_client.concurrency import now
from chain_client.node import events
from chain_client.protocol import duties
from chain_client.protocol.checkpoint_choice import EpochBoundary
from chain_client.protocol.epoch import Epoch
from tests.simulation.schedule import FaultKind
from tests.simulation.trainer import SCHEMA, read_weights
from tests.simulation.virtual_time import PROCESS

_AFTERMATH = 35  # seconds for which a fault can still be felt: a late message, a catch-up, a peer's silence
_HARMLESS = FaultKind.EQUIVOCATION, FaultKind.PAUSE  # with only these, everyone still reaches everyone


class Violation(AssertionError):
    pass


class ObservedEpoch(Epoch):
    """The real `Epoch`, which also shows the referee the facts that go in and the duties that come out."""

    def __init__(self, *arguments, **options):
        self.client = PROCESS.get()
        self.referee = self.client.world.referee
        self.claims = defaultdict(dict)  # the true weights behind what it was told, by height and sender
        self.has_warned = False  # that its weights fall short
        super().__init__(*arguments, **options)

    def loaded(self, weights_hash):
        self.referee.began(self)
        super().loaded(weights_hash)

    def announced(self, announcement):
        super().announced(announcement)
        self.referee.announced(self, announcement)

    def did_apply(self, duty):
        self.referee.applied(self, duty)
        super().did_apply(duty)

    def due(self):
        for duty in super().due():
            if isinstance(duty, duties.QueryMissingResults):
                self.referee.lacks_result(self, duty.height)
            yield duty


@dataclass(frozen=True)
class Saved:
    weights: bytes
    rounds_missed: int
    has_warned: bool


@dataclass
class EpochRecord:
    number: int
    began: float
    starts: dict = field(default_factory=dict)  # weights, by client
    results: dict = field(default_factory=dict)  # by height: the rate and commitments, as first applied
    weights: dict = field(default_factory=dict)  # by wallet and height
    published: dict = field(default_factory=lambda: defaultdict(set))  # by height: payloads' digests
    forked: dict = field(default_factory=lambda: defaultdict(set))  # by height: commitments with two nonces
    saved: dict = field(default_factory=dict)  # by wallet
    holders: dict = field(default_factory=dict)  # by client: its `Epoch`, unless it died with the weights
    perfect: Counter = field(default_factory=Counter)  # by height and weights: who applied every batch
    stayed: tuple = ()  # wallets
    height: int = 0
    last_seen: float = 0.0  # when it was last under way


class Referee:
    def __init__(self, world, trace):
        self._world, self._trace = world, trace
        self.counts, self.epochs = Counter(), {}
        self.has_recovered = False
        self.newest_weights = None
        self._outages = []  # the start and end of each time that a client was down
        self._discarded_before = 0  # the first epoch whose training has not been given up

    def note(self, client, what, detail=""):
        self.counts[what] += 1
        self.trace(f"client {client.number}: {what}: {detail}")

    def trace(self, line):
        if self._trace:
            self._trace(f"{now():7.2f}  {line}".replace(str(self._world.folder), ""))

    def observe(self, state):
        coordinator, epoch = state.coordinator, state.coordinator.epoch_state
        record = self.epochs.setdefault(epoch.start_timestamp, EpochRecord(coordinator.progress.epoch, now()))
        record.stayed = EpochBoundary.of(state).members or record.stayed
        if coordinator.run_state.in_round:
            record.height, record.last_seen = epoch.current_round.height, now()
        members = [c.number for c in self._world.clients if epoch.index_of(c.key) is not None]
        self.trace(
            f"chain: {coordinator.run_state}, epoch {coordinator.progress.epoch}, step "
            f"{coordinator.progress.step}, height {epoch.current_round.height}, members {members}, "
            f"witnesses at {[witness.proof.index for witness in epoch.current_round.witnesses]}"
        )

    def reported(self, client, event):
        if isinstance(
            event, events.Trouble | events.Notice | events.Refused | events.Saved | events.Finished
        ):
            self.note(client, f"events: {type(event).__name__}", event)
        if isinstance(event, events.Transferring) and event.done_bytes == event.total_bytes:
            self.counts["checkpoints fetched"] += 1
        for epoch in client.epochs[:1] if isinstance(event, events.Trouble) else ():
            epoch.has_warned |= bool(epoch.desync_reason or (epoch.over and epoch.rounds_missed))

    def restarted(self, client):
        if client.down_since is not None:
            self._outages.append((client.down_since, now()))

    def lost_weights(self, client):
        self._outages.append((now(), now()))
        for epoch in client.epochs:
            self.epochs[epoch.id].holders.pop(client, None)

    def training_is_given_up(self):
        """By the owner, who sets another model, or by an operator, who passes --allow-restart."""
        self._discarded_before = self._world.coordinator.progress.epoch

    # Nobody is dropped when nothing has gone wrong.

    def landed(self, instruction):
        if instruction == "health_check":
            self.counts["health checks"] += 1
            has_lies = any(fault.kind is FaultKind.EQUIVOCATION for fault in self._world.network.faults)
            if not self._is_disturbed_since(0) and not has_lies:
                raise Violation("a client was dropped although nothing had gone wrong")

    # Clients that apply a step apply the same results, at the same rate.

    def applied(self, epoch, duty):
        record, client = self.epochs[epoch.id], epoch.client
        weights, (rate, commitments) = client.trainer.weights, client.trainer.last_applied
        height, step = duty.results_height, duty.applied_at_step - 2
        record.weights[epoch.me, height + 2] = self.newest_weights = weights
        self.note(client, "steps applied", f"{step}, {len(commitments)} results")
        self.counts["batches untrained"] += len(duty.untrained)
        self.counts["steps applied late, catching up"] += height < epoch.height - 2
        first_rate, first = record.results.setdefault(height, (rate, commitments))
        # The one exception: the chain elects commitments, and a commitment does not cover the trainer nonce.
        if rate != first_rate or (first ^ commitments) - record.forked[height]:
            raise Violation(f"two clients applied different results for step {step}")
        if first != commitments:
            self.note(client, "splits by equivocation", step)
        if commitments and not duty.untrained and record.began > self._world.schedule.last_fault_ends:
            record.perfect[height, weights] += 1
            self.has_recovered |= record.perfect[height, weights] == self._world.schedule.clients

    def lacks_result(self, epoch, height):
        self.counts["queries for a missing result"] += 1
        if self.epochs[epoch.id].published[height] <= {
            held.claim.digest for held in epoch.rounds[height].held
        }:
            raise Violation(f"client {epoch.client.number} waits for a result that nobody published")

    # Nobody publishes from weights that it has heard most members contradict.

    def announced(self, epoch, announcement):
        sender, height = announcement.sender, announcement.height
        if announcement.state_hash and height in epoch.rounds:
            epoch.claims[height][sender] = self.epochs[epoch.id].weights[sender, height]

    def trained(self, client, duty, payload):
        epoch = client.epochs[0]
        record = self.epochs[epoch.id]
        self.note(client, "results published", duty.step)
        record.published[duty.height].add(sha256(payload).digest())
        for height in {duty.height - 1, duty.height} & epoch.rounds.keys():
            members, claims = epoch.rounds[height].members, epoch.claims[height]
            votes = Counter(claims[member.signer] for member in members if member.signer in claims)
            del votes[record.weights[epoch.me, height]]
            if 2 * max(votes.values(), default=0) > len(members) and not epoch.desync_reason:
                raise Violation(f"client {client.number} trained step {duty.step} on outvoted weights")
        if self._world.network.suffers(FaultKind.EQUIVOCATION, client.number):
            claim, has_other_nonce = client.equivocator.fork(payload)
            self.note(client, "equivocations", duty.step)
            record.published[duty.height].add(claim.digest)
            if has_other_nonce:
                record.forked[duty.height].add(SCHEMA.check(payload).commitment)

    # An epoch starts from one model, the newest, unless the operator allows otherwise.

    def began(self, epoch):
        record, client, weights = self.epochs[epoch.id], epoch.client, epoch.client.trainer.weights
        record.weights |= {(epoch.me, height): weights for height in (0, 1)}
        record.starts[client], record.holders[client] = weights, epoch
        self.note(client, "epochs begun", f"from {weights.hex()[:6]}")
        last = self._last_trained(before=record.number)
        if last:
            self._check_nothing_is_lost(last, weights)
        if not self._is_disturbed_since((last or record).last_seen - _AFTERMATH):
            self._check_agreement(record.starts.values(), f"epoch {record.number} began")
            if last:
                self._check_the_best_won(last, weights)
                self.counts["starts that resolved a split"] += self._is_split(last)
        elif len(set(record.starts.values())) > 1:
            self.note(client, "split starts, during faults")

    def saved(self, client):
        epoch = client.epochs[0]
        saved = Saved(client.trainer.weights, epoch.rounds_missed, epoch.has_warned)
        self.epochs[epoch.id].saved[client.key] = saved
        self.note(
            client, "checkpoints saved", f"{saved.weights.hex()[:6]}, {saved.rounds_missed} rounds missed"
        )
        self.counts["checkpoints saved after a result was lost"] += bool(epoch.desync_reason)

    def finished(self):
        ends = [event for client in self._world.clients for event in client.events(events.Finished)]
        finals, last = [read_weights(Path(event.folder)) for event in ends], self._last_trained()
        self.counts["runs finished" if finals else "runs finished without weights"] += 1
        if not finals:
            self.check_loss_is_real()
        for weights in finals if last else ():
            self._check_nothing_is_lost(last, weights)
        if last and not self._is_disturbed_since(last.last_seen - _AFTERMATH):
            self._check_agreement(finals, "the run ended")

    def _last_trained(self, before=float("inf")):
        trained = [
            r for r in self.epochs.values() if r.results and self._discarded_before <= r.number < before
        ]
        return trained[-1] if trained else None

    def _is_disturbed_since(self, moment):
        faults = [(f.start, f.end) for f in self._world.network.faults if f.kind not in _HARMLESS]
        is_down = any(client.down_since is not None for client in self._world.clients)
        return is_down or any(start <= now() and moment <= end for start, end in (*faults, *self._outages))

    def _check_agreement(self, weights, when):
        if len(set(weights)) > 1:
            raise Violation(f"{when} with different weights, although every client could reach every other")

    def _is_split(self, record):
        by_height = {(height, weights) for (_, height), weights in record.weights.items()}
        return len(by_height) > len({height for height, _ in by_height})

    def _check_nothing_is_lost(self, last, weights):
        since = [record for record in self.epochs.values() if record.number >= last.number]
        if all(saved.weights != weights for record in since for saved in record.saved.values()):
            raise Violation(f"the training of epoch {last.number} was lost in silence")
        sources = [saved for saved in last.saved.values() if saved.weights == weights]
        if sources and last.height - 1 - sources[0].rounds_missed < len(last.results):
            if not all(saved.has_warned for saved in sources):
                raise Violation(f"the last steps of epoch {last.number} were lost in silence")
            self.counts["starts from a checkpoint that fell short"] += 1

    def _check_the_best_won(self, last, weights):
        missed = min((s.rounds_missed for s in last.saved.values() if s.weights == weights), default=0)
        for wallet, other in last.saved.items():
            if wallet in last.stayed and not other.has_warned and other.rounds_missed < missed:
                raise Violation(f"a client had all of epoch {last.number}, and less was elected")

    # A run waits for lost weights only if they died with every process that had them.

    def check_loss_is_real(self):
        records = list(self.epochs.values())
        last_long = max((n for n, record in enumerate(records) if record.height >= 2), default=0)
        if any(record.saved for record in records[last_long:]):
            raise Violation("the weights are taken for lost, although a reachable client has saved them")
        last = self._last_trained()
        for client, epoch in last.holders.items() if last and not last.saved else ():
            was_outvoted = "different weights" in (epoch.desync_reason or "")
            if epoch.applied == len(last.results) and not was_outvoted and epoch not in client.epochs:
                raise Violation(f"client {client.number} had the newest weights, and threw them away")
