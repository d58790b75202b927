"""The client's state, folded from its events. The terminal and every exporter read this, and nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from chain_client.node import events
from chain_client.observe.series import DownsampledSeries
from chain_client.protocol.state import MAX_CLIENTS, STORED_ROUNDS, RunState

K = TypeVar("K")
V = TypeVar("V")

_RECENT_ROUNDS = 8
_RECENT_BATCHES = 100
_MOST_TASKS = 64
_MOST_TRANSFERS = 4
_QUIET_TRANSFER_SECONDS = 60.0  # one that fails just stops reporting
_QUIET_RPC_SECONDS = 90.0  # the balance is read every 30
_IDLE_ROUNDS = 3  # nobody trains in an epoch's last two


@dataclass(frozen=True)
class RoundStatus:
    """What one round took and brought, or the mean of several."""

    seconds: float = 0.0
    compute: float = 0.0  # seconds in forward and backward passes
    encode: float = 0.0  # the rest of making our result
    apply: float = 0.0
    tokens: float = 0.0  # everyone's
    downloaded: float = 0.0

    def __add__(self, other: "RoundStatus") -> "RoundStatus":
        return RoundStatus(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @property
    def parts(self) -> dict[str, float]:
        work = {"compute": self.compute, "encode": self.encode, "apply": self.apply}
        return work | {"wait": max(self.seconds - sum(work.values()), 0.0)}


@dataclass(frozen=True)
class ClientStatus:
    """It never changes, so any thread may read it. Every `_at` is a reading of `time.monotonic`."""

    started: events.Started | None = None
    described: events.Described | None = None
    plan: events.Planned | None = None
    phase: events.PhaseChanged | None = None
    phase_at: float = 0.0
    health: events.HealthChanged | None = None
    heard_at: float = 0.0  # from the RPC
    is_dropped: bool = False  # from this epoch
    idle_rounds: int = 0  # the latest ones that were ours to train, and passed without a result

    trained: tuple[events.Trained, ...] = ()  # the recent ones
    losses: DownsampledSeries = field(default_factory=DownsampledSeries)
    rounds: tuple[RoundStatus, ...] = ()  # the last few that ended
    this_round: RoundStatus = field(default_factory=RoundStatus)
    round_at: float = 0.0

    peers: tuple[str, ...] = ()
    received: Mapping[str, events.Received] = field(default_factory=dict)  # each wallet's latest
    moving: Mapping[str, tuple[events.Transferring, float]] = field(default_factory=dict)

    witnessed: events.Witnessed | None = None
    witnessed_at: float = 0.0
    earned: events.Earned | None = None
    balance: events.BalanceRead | None = None
    evaluations: Mapping[str, events.Evaluated] = field(default_factory=dict)
    sample: events.Generated | None = None
    saved: events.Saved | None = None
    uploaded: events.Uploaded | None = None
    trouble: events.Trouble | None = None
    trouble_at: float = 0.0

    # Since this process started.
    tokens_trained: int = 0
    results_published: int = 0
    results_counted: int = 0
    results_missed: int = 0
    results_received: int = 0
    results_refused: int = 0
    bytes_received: int = 0
    witnesses_landed: int = 0
    warnings: int = 0

    @property
    def is_training(self) -> bool:
        return self.phase is not None and self.phase.role in ("trainer", "witness")

    @property
    def latest(self) -> events.Trained | None:
        return self.trained[-1] if self.trained else None

    @property
    def usual_round(self) -> RoundStatus | None:
        total = sum(self.rounds, RoundStatus())
        if total.seconds <= 0:
            return None
        return RoundStatus(**{name: value / len(self.rounds) for name, value in vars(total).items()})

    @property
    def own_speed(self) -> float | None:
        """Tokens a second while it worked on its latest batch."""
        return self.latest.tokens / self.latest.seconds if self.latest and self.latest.seconds else None

    @property
    def run_speed(self) -> float | None:
        """Everyone's tokens a second, waits included. A client outside the rounds cannot know it."""
        usual = self.usual_round
        return usual.tokens / usual.seconds if usual and self.is_training else None

    @property
    def bandwidth(self) -> float | None:
        usual = self.usual_round
        return usual.downloaded / usual.seconds if usual and self.is_training else None

    def fault(self, now: float) -> str | None:
        """Why the client is unhealthy, if it is. Of several, the one that may have caused the rest."""
        if self.balance and now - self.heard_at > _QUIET_RPC_SECONDS:
            return f"the RPC has not answered for over {_QUIET_RPC_SECONDS:.0f} s"
        if self.health and not self.health.healthy:
            return self.health.reason
        if self.is_dropped:
            return "the chain has dropped this client, which is out until the next epoch"
        if self.idle_rounds >= _IDLE_ROUNDS:
            return f"this client has published no result for {self.idle_rounds:,} rounds"
        return None

    def seconds_left(self, now: float) -> float | None:
        if self.phase is None or self.phase.seconds_left is None:
            return None
        return max(self.phase.seconds_left - (now - self.phase_at), 0.0)

    def transfers(self, now: float) -> list[events.Transferring]:
        return [
            transfer
            for transfer, reported_at in self.moving.values()
            if transfer.done_bytes < transfer.total_bytes and now - reported_at < _QUIET_TRANSFER_SECONDS
        ]

    def after(self, event: events.Event, now: float) -> "ClientStatus":
        match event:
            case events.Started():
                return replace(self, started=event)
            case events.Described():
                return replace(self, described=event)
            case events.Planned():
                return replace(self, plan=event)
            case events.PhaseChanged():
                return self._after_phase(event, now)
            case events.Dropped(is_us=True):
                return replace(self, is_dropped=True)
            case events.HealthChanged():
                return replace(self, health=event)
            case events.Trained():
                return self._after_training(event)
            case events.Applied():
                return self._after_applying(event)
            case events.Received():
                return self._after_receiving(event)
            case events.Refused():
                return replace(self, results_refused=self.results_refused + 1)
            case events.PeersChanged():
                return replace(self, peers=event.connected)
            case events.Transferring():
                return replace(self, moving=_put(self.moving, event.what, (event, now), _MOST_TRANSFERS))
            case events.Witnessed():
                return replace(
                    self, witnessed=event, witnessed_at=now, witnesses_landed=self.witnesses_landed + 1
                )
            case events.Earned():
                return replace(self, earned=event)
            case events.BalanceRead():
                return replace(self, balance=event, heard_at=now)
            case events.Evaluated():
                return replace(self, evaluations=_put(self.evaluations, event.task, event, _MOST_TASKS))
            case events.Generated():
                return replace(self, sample=event)
            case events.Saved():
                return replace(self, saved=event)
            case events.Uploaded():
                return replace(self, uploaded=event)
            case events.Trouble():
                return replace(self, trouble=event, trouble_at=now, warnings=self.warnings + 1)
        return self

    def _after_phase(self, phase: events.PhaseChanged, now: float) -> "ClientStatus":
        picture = replace(self._clocked(phase, now), phase=phase, phase_at=now, heard_at=now)
        if self.phase and self.phase.epoch == phase.epoch and RunState(phase.run_state).in_epoch:
            return picture
        return replace(picture, is_dropped=False, idle_rounds=0)

    def _clocked(self, phase: events.PhaseChanged, now: float) -> "ClientStatus":
        """A round lasts until the step moves on, or the rounds stop."""
        before = self.phase if self.is_training else None
        if before and before.step == phase.step and RunState(phase.run_state).in_round:
            return self
        begun = replace(self, this_round=RoundStatus(), round_at=now)
        if before is None:
            return begun
        ended = replace(self.this_round, seconds=now - self.round_at)
        was_idle = self.latest is None or self.latest.step != before.step
        return replace(
            begun, rounds=(*self.rounds, ended)[-_RECENT_ROUNDS:], idle_rounds=self.idle_rounds + was_idle
        )

    def _after_training(self, event: events.Trained) -> "ClientStatus":
        rest = max(event.seconds - event.compute_seconds, 0.0)
        return replace(
            self,
            trained=(*self.trained, event)[-_RECENT_BATCHES:],
            idle_rounds=0,
            losses=self.losses.plus(event.step, event.loss),
            this_round=self.this_round
            + RoundStatus(compute=event.compute_seconds, encode=rest, tokens=event.tokens),
            tokens_trained=self.tokens_trained + event.tokens,
            results_published=self.results_published + 1,
        )

    def _after_applying(self, event: events.Applied) -> "ClientStatus":
        undecided = self.trained[-STORED_ROUNDS:]
        ours = [(mine.first_sample, mine.last_sample) for mine in undecided if mine.step == event.step]
        missed = sum(batch in event.untrained for batch in ours)
        return replace(
            self,
            this_round=self.this_round + RoundStatus(apply=event.seconds),
            results_counted=self.results_counted + len(ours) - missed,
            results_missed=self.results_missed + missed,
        )

    def _after_receiving(self, event: events.Received) -> "ClientStatus":
        return replace(
            self,
            received=_put(self.received, event.wallet, event, MAX_CLIENTS),
            this_round=self.this_round + RoundStatus(tokens=event.tokens, downloaded=event.payload_bytes),
            results_received=self.results_received + 1,
            bytes_received=self.bytes_received + event.payload_bytes,
        )


def _put(mapping: Mapping[K, V], key: K, value: V, limit: int) -> dict[K, V]:
    """A copy with this entry. Past the limit, the key that came first goes."""
    grown = {**mapping, key: value}
    if len(grown) > limit:
        del grown[next(iter(grown))]
    return grown
