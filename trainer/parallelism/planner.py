"""Choosing a layout."""

from dataclasses import dataclass
from pathlib import Path

from trainer.errors import TrainerError
from trainer.layout import Layout
from trainer.parallelism import infeasible
from trainer.parallelism.estimate import Estimate, describe, format_bytes, format_seconds
from trainer.parallelism.job import Job, Pins
from trainer.parallelism.machine import Machine
from trainer.parallelism.probes import Corrections
from trainer.parallelism.search import candidate_layouts, ranked
from trainer.parallelism.table import pins_from_table

RUNNERS_UP = 4
# A layout is refused if its estimate is this many times the deadline. Below that, the probe step decides.
MAX_OVERRUN, MAX_ROUGH_OVERRUN = 1.25, 10


class NoPlan(TrainerError):
    """No layout fits or meets the deadline. The message says what would."""


@dataclass(frozen=True)
class Plan:
    estimate: Estimate
    runners_up: tuple[Estimate, ...]  # other arrangements that fit, fastest first
    notes: tuple[str, ...]  # what was skipped, assumed or overridden, a line each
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
            f"{describe(self.layout)} on {devices}: about {format_seconds(self.seconds)} a round, "
            f"{format_bytes(self.estimate.memory.total)} a worker"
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
    notes += _notes(job, machine, choice, corrections)
    return Plan(choice, _distinct(choice, others), tuple(notes), warning)


def _candidates(job: Job, machine: Machine, pins: Pins, corrections: Corrections) -> list[Estimate]:
    tried = candidate_layouts(job, machine, pins)
    if not tried:
        raise NoPlan(infeasible.impossible_pins(job, machine, pins))
    counted = ranked(tried, machine.host_memory)
    if not counted:
        raise NoPlan(infeasible.too_large(job, machine, pins, tried))
    # An old probe may have run on a loaded machine. It affects the choice, but must never cause a refusal,
    # because then no new probe would ever replace it.
    corrected = []
    if corrections.measured:
        corrected = ranked(candidate_layouts(job, machine, pins, corrections), machine.host_memory)
    best = min(counted[:1] + corrected[:1], key=lambda candidate: candidate.seconds)
    if job.deadline and best.seconds > job.deadline * (MAX_ROUGH_OVERRUN if best.rough else MAX_OVERRUN):
        raise NoPlan(infeasible.too_slow(job, machine, pins, best, job.deadline))
    return corrected or counted


def _notes(job: Job, machine: Machine, choice: Estimate, corrections: Corrections) -> list[str]:
    notes = []
    if not job.model.exact:
        notes.append(f"The planner has no profile of {job.model.family}: estimating its layers as Llama's")
    idle = [device for device in machine.devices if device.id not in choice.layout.devices]
    if idle:
        names = ", ".join(f"{device.id} ({device.name})" for device in idle)
        notes.append(f"Not using {names}: no allowed layout is faster with more GPUs")
    if corrections.measured:
        which = "this layout" if choice.layout in corrections.measured else "other layouts"
        notes.append(f"The estimates are corrected by earlier probes of {which}")
    if job.deadline and choice.seconds > job.deadline:
        notes.append(
            f"The estimate of {format_seconds(choice.seconds)} is over the round's "
            f"{format_seconds(job.deadline)}, but it is uncertain: the probe step will measure it"
        )
    return notes


def _distinct(choice: Estimate, others: list[Estimate]) -> tuple[Estimate, ...]:
    """The best of each other arrangement, so that the runners-up are not one layout's small variations.

    A single worker has only such variations, so then they are shown.
    """
    best: dict[object, Estimate] = {}
    for candidate in (choice, *others):
        layout = candidate.layout
        mesh = layout.replicas, layout.shards, layout.tensor
        best.setdefault(layout if choice.layout.workers == layout.workers == 1 else mesh, candidate)
    return tuple(best.values())[1 : 1 + RUNNERS_UP]
