"""Every metric, for every exporter. A name that upstream has too means the same here."""

import math
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from chain_client.observe.client_status import ClientStatus
from chain_client.protocol.state import RunState

PREFIX = "psyche_"
_ROLES = ("not_in_round", "trainer", "witness")
_LARGEST_EXPONENT = 709


@dataclass(frozen=True)
class Metric:
    name: str
    help: str
    read: Callable[[ClientStatus], float | Mapping[str, float] | None]  # None: not measured yet
    label: str | None = None  # what the keys are, if `read` gives several values
    is_counter: bool = False
    wandb: str | None = None  # its key there; {} stands for the label's value

    def samples(self, picture: ClientStatus) -> list[tuple[dict[str, str], float]]:
        value = self.read(picture)
        if isinstance(value, Mapping):
            return [({str(self.label): key}, float(each)) for key, each in value.items()]
        return [] if value is None else [({}, float(value))]


def wandb_row(picture: ClientStatus) -> dict[str, float]:
    return {
        metric.wandb.format(*(re.sub("[^a-z0-9]", "_", key.lower()) for key in labels.values())): value
        for metric in METRICS
        if metric.wandb
        for labels, value in metric.samples(picture)
    }


def _counter(
    name: str, help: str, read: Callable[[ClientStatus], int | None], wandb: str | None = None
) -> Metric:
    return Metric(name, help, read, is_counter=True, wandb=wandb)


def _run_state(picture: ClientStatus) -> dict[str, float] | None:
    return {str(state): state == picture.phase.run_state for state in RunState} if picture.phase else None


def _role(picture: ClientStatus) -> dict[str, float]:
    ours = picture.phase.role if picture.phase and picture.is_training else _ROLES[0]
    return {role: role == ours for role in _ROLES}


def _perplexity(picture: ClientStatus) -> float | None:
    if picture.latest is None:
        return None
    return math.inf if picture.latest.loss > _LARGEST_EXPONENT else math.exp(picture.latest.loss)


def _efficiency(picture: ClientStatus) -> float | None:
    usual = picture.usual_round
    return min((usual.compute + usual.encode) / usual.seconds, 1.0) if usual else None


def _transfers(picture: ClientStatus) -> dict[str, float]:
    return {each.what: each.done_bytes / each.total_bytes for each in picture.transfers(time.monotonic())}


# fmt: off
METRICS = (
    Metric("healthy", "1, or 0 while the health route gives a reason",
           lambda p: p.fault(time.monotonic()) is None),
    Metric("run_state", "1 for the phase that the run is in",
           _run_state, label="state"),
    Metric("participating_in_round", "1 for this client's role in the round",
           _role, label="role"),
    Metric("round_step", "The run's step",
           lambda p: p.phase.step if p.phase else None, wandb="coordinator/step"),
    Metric("epoch", "The run's epoch",
           lambda p: p.phase.epoch if p.phase else None, wandb="coordinator/epoch"),
    Metric("clients", "Clients in the epoch",
           lambda p: p.phase.clients if p.phase else None, wandb="coordinator/num_clients"),
    Metric("total_tokens", "Tokens that the run's earlier steps were given",
           lambda p: p.phase.total_tokens if p.phase else None, wandb="train/total_tokens"),
    Metric("token_batch_size", "Tokens in the step, over all clients",
           lambda p: p.phase.batch_tokens if p.phase else None, wandb="train/global_token_batch_size"),

    Metric("training_loss", "Loss on this client's latest batch",
           lambda p: p.latest.loss if p.latest else None, wandb="train/loss"),
    Metric("training_perplexity", "e to the power of that loss",
           _perplexity, wandb="train/perplexity"),
    Metric("learning_rate", "Learning rate of that batch",
           lambda p: p.latest.learning_rate if p.latest else None, wandb="train/lr"),
    Metric("last_train_time_seconds", "Time that the batch took",
           lambda p: p.latest.seconds if p.latest else None),
    Metric("client_tokens_per_second", "This client's speed on the batch",
           lambda p: p.own_speed, wandb="client/tokens_per_sec"),
    Metric("tokens_per_second", "The whole run's speed over recent rounds",
           lambda p: p.run_speed, wandb="train/tokens_per_sec"),
    Metric("training_efficiency", "Share of recent rounds spent training",
           _efficiency, wandb="train/efficency"),  # so spelt upstream
    Metric("round_seconds", "A recent round's mean time, by where it went",
           lambda p: p.usual_round.parts if p.usual_round else None, label="part", wandb="round/{}_seconds"),
    Metric("eval_metrics", "Each evaluation task's score",
           lambda p: {task: e.score for task, e in p.evaluations.items()}, label="metric", wandb="eval/{}"),

    _counter("tokens_trained_total", "Tokens that this client has trained",
             lambda p: p.tokens_trained),
    _counter("results_published_total", "Results that it has published",
             lambda p: p.results_published),
    _counter("results_counted_total", "Those that went into the model",
             lambda p: p.results_counted),
    _counter("results_missed_total", "Those that were left out",
             lambda p: p.results_missed),
    _counter("witnesses_landed_total", "Its witnesses of rounds that the chain has confirmed",
             lambda p: p.witnesses_landed),
    Metric("last_witnessed_step", "The step of the latest",
           lambda p: p.witnessed.step if p.witnessed else None),
    Metric("points_earned", "The wallet's points in this run",
           lambda p: p.earned.points if p.earned else None, wandb="client/points"),
    Metric("points_slashed", "Points that it has been fined",
           lambda p: p.earned.slashed if p.earned else None),
    Metric("balance_lamports", "The wallet's balance",
           lambda p: p.balance.lamports if p.balance else None),
    _counter("fees_lamports_total", "What has left the wallet",
             lambda p: p.balance.spent if p.balance else None, wandb="client/fees_lamports"),

    Metric("peer_connections", "Peers that are connected",
           lambda p: len(p.peers)),
    _counter("downloads_finished", "Peers' results received and accepted",
             lambda p: p.results_received),
    _counter("download_bytes", "Their size",
             lambda p: p.bytes_received),
    _counter("results_refused_total", "Peers' results that failed a check",
             lambda p: p.results_refused),
    Metric("bandwidth_bytes_per_second", "Results received over recent rounds",
           lambda p: p.bandwidth),
    Metric("transfer_progress", "Share done of each model transfer under way",
           _transfers, label="transfer"),
    Metric("saved_step", "Step of the latest checkpoint saved",
           lambda p: p.saved.step if p.saved else None),
    Metric("uploaded_step", "Step of the latest checkpoint uploaded",
           lambda p: p.uploaded.step if p.uploaded else None),
    _counter("warnings_total", "Warnings logged",
             lambda p: p.warnings),
)
# fmt: on
