"""Choosing a layout."""

from dataclasses import dataclass
from pathlib import Path

from trainer.errors import TrainerError
from trainer.layout import Layout
from trainer.parallelism import infeasible
from trainer.parallelism.estimate import Estimate, amount, describe, duration
from trainer.parallelism.job import Job, Pins
from trainer.parallelism.machine import Machine
from trainer.parallelism.probes import Corrections
from trainer.parallelism.search import ranked, survey
from trainer.parallelism.table import pins_from_table

RUNNERS_UP = 4
# By how many times an estimate must miss the deadline to refuse on it. Short of that, the probe decides.
CERTAIN_MISS, CERTAIN_ROUGH_MISS = 1.25, 10


class NoPlan(TrainerError):
    """No layout fits or meets the deadline. The message says what would."""


@dataclass(frozen=True)
class Plan:
    estimate: Estimate
    runners_up: tuple[Estimate, ...]  # other arrangements that fit, fastest first
    notes: tuple[str, ...]  # what was left out, assumed or overruled, a line each
    warning: str | None = None  # the note, if any, on a table that was not followed

    @property
    def layout(self) -> Layout:
        return self.estimate.layout

    @property
    def seconds(self) -> float:
        return self.estimate.seconds

    @property
    def summary(self) -> str:
        ids = list(dict.fromkeys(self.layout.devices))
        devices = ", ".join(ids) if len(ids) <= 4 else f"{len(ids)} GPUs"
        if self.layout.machines > 1:
            devices += f" of each of {self.layout.machines} machines"
        return (
            f"{describe(self.layout)} on {devices}: about {duration(self.seconds)} a round, "
            f"{amount(self.estimate.memory.total)} a worker"
        )


def plan(job: Job, machine: Machine, pins: Pins | None = None, table: Path | None = None) -> Plan:
    """The fastest layout that fits. `table` is a parallelism_data.json, followed where it can be."""
    pins, corrections = pins or Pins(), Corrections(job, machine)
    notes = [*machine.notes, *corrections.notes]
    candidates = warning = None
    if table is not None:
        try:
            candidates = _candidates(job, machine, pins_from_table(table, machine, pins), corrections)
            notes.append(f"Following {table.name}")
        except TrainerError as error:
            notes.append(warning := f"Not following {table.name}: {error}")
    choice, *others = candidates or _candidates(job, machine, pins, corrections)
    notes += _remarks(job, machine, choice, corrections)
    return Plan(choice, _distinct(choice, others), tuple(notes), warning)


def _candidates(job: Job, machine: Machine, pins: Pins, corrections: Corrections) -> list[Estimate]:
    tried = survey(job, machine, pins)
    if not tried:
        raise NoPlan(infeasible.impossible_pins(job, machine, pins))
    counted = ranked(tried, machine.host_memory)
    if not counted:
        raise NoPlan(infeasible.too_large(job, machine, pins, tried))
    # An old probe may have run on a loaded machine. It steers the choice, but never refuses a run alone:
    # no new probe would ever replace it.
    corrected = []
    if corrections.measured:
        corrected = ranked(survey(job, machine, pins, corrections), machine.host_memory)
    best = min(counted[:1] + corrected[:1], key=lambda candidate: candidate.seconds)
    if job.deadline and best.seconds > job.deadline * (CERTAIN_ROUGH_MISS if best.rough else CERTAIN_MISS):
        raise NoPlan(infeasible.too_slow(job, machine, pins, best, job.deadline))
    return corrected or counted


def _remarks(job: Job, machine: Machine, choice: Estimate, corrections: Corrections) -> list[str]:
    notes = []
    if not job.model.exact:
        notes.append(
            f"The layers of {job.model.family} are unfamiliar, so their work is estimated as a Llama's"
        )
    idle = [device for device in machine.devices if device.id not in choice.layout.devices]
    if idle:
        names = ", ".join(f"{device.id} ({device.name})" for device in idle)
        notes.append(f"Left out {names}: no layout that is allowed is faster with more")
    if corrections.measured:
        which = "this layout" if choice.layout in corrections.measured else "other layouts"
        notes.append(f"The estimates are corrected by earlier probes of {which}")
    if job.deadline and choice.seconds > job.deadline:
        notes.append(
            f"The estimate of {duration(choice.seconds)} is over the round's {duration(job.deadline)}, "
            "but too uncertain to refuse on: the probe step will tell"
        )
    return notes


def _distinct(choice: Estimate, others: list[Estimate]) -> tuple[Estimate, ...]:
    """The best of each other arrangement, so that the runners-up are not one layout's small variations.

    A lone worker has nothing but variations, so they are shown.
    """
    best: dict[object, Estimate] = {}
    for candidate in (choice, *others):
        layout = candidate.layout
        mesh = layout.replicas, layout.shards, layout.tensor
        best.setdefault(layout if choice.layout.workers == layout.workers == 1 else mesh, candidate)
    return tuple(best.values())[1 : 1 + RUNNERS_UP]
