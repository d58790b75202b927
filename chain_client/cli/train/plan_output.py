"""What `plan` prints."""

import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from chain_client.cli.common.output import aligned
from trainer.parallelism import Job, Machine, Plan
from trainer.parallelism.estimate import Estimate, describe, format_bytes, format_seconds

WIDTH, BAR = 80, 40


def document(job: Job, machine: Machine, chosen: Plan) -> dict[str, Any]:
    model = job.model
    return {
        "model": {"family": model.family, "parameters": model.parameters, "exact": model.exact},
        "seq_len": job.seq_len,
        "samples": job.samples,
        "deadline": job.deadline,
        "devices": [
            {"id": one.id, "name": one.name, "free_bytes": one.free_memory, "capability": one.capability}
            for one in machine.devices
        ],
        "host_memory_bytes": machine.host_memory,
        **_facts(chosen.estimate),
        "runners_up": [_facts(other) for other in chosen.runners_up],
        "notes": chosen.notes,
    }


def _facts(estimate: Estimate) -> dict[str, Any]:
    layout = estimate.layout
    return {
        "layout": asdict(layout) | {"data_parallelism": layout.data_ranks},
        "seconds": asdict(estimate.timing) | {"total": estimate.seconds},
        "rough": estimate.rough,
        "memory_bytes": asdict(estimate.memory) | {"total": estimate.memory.total},
        "usable_bytes": estimate.usable_memory,
        "host_bytes": estimate.host_memory,
    }


def lines(job: Job, machine: Machine, chosen: Plan) -> Iterator[str]:
    estimate, timing = chosen.estimate, chosen.estimate.timing
    limit = f", within {format_seconds(job.deadline)}" if job.deadline else ""
    parts = {
        "compute": timing.compute,
        "communication": timing.communication,
        "optimizer step": timing.update,
    }
    host = "enough" if machine.host_memory is None else format_bytes(machine.host_memory)
    rows = {
        "Model": f"{job.model.family}, {_count(job.model.parameters)} parameters",
        "Round": f"{job.samples:,} samples of {job.seq_len:,} tokens{limit}",
        "Machine": f"{machine}, with {host} host memory",
        "Plan": describe(chosen.layout),
        "Time": f"{'very roughly' if estimate.rough else 'about'} {format_seconds(estimate.seconds)}: "
        + ", ".join(
            f"{part / timing.total:.0%} {name}" for name, part in parts.items() if part > timing.total / 200
        ),
    }
    for line in aligned(rows):
        yield from textwrap.wrap(line, WIDTH, subsequent_indent=" " * len("Machine  "))
    yield from ("", *_memory(estimate))
    if chosen.runners_up:
        yield from ("", "Runners-up")
    for other in chosen.runners_up:
        costs = f"  {format_seconds(other.seconds):>8} {format_bytes(other.memory.total):>10}  "
        yield from textwrap.wrap(
            describe(other.layout), WIDTH, initial_indent=costs, subsequent_indent=" " * len(costs)
        )
    if notes := [note for note in chosen.notes if note != chosen.warning]:
        yield ""
    for note in notes:
        yield from textwrap.wrap(
            f"{note}.", WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )


def _memory(estimate: Estimate) -> Iterator[str]:
    memory = estimate.memory
    usable = format_bytes(estimate.usable_memory)
    yield f"Memory of each worker: {format_bytes(memory.total)}, of {usable} usable"
    for part, size in asdict(memory).items():
        yield f"  {part:<12}{format_bytes(size):>10}  {'#' * round(BAR * size / memory.total)}".rstrip()
    if estimate.host_memory:
        yield f"  {'on the host':<12}{format_bytes(estimate.host_memory):>10}  for all workers"


def _count(parameters: int) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6)):
        if parameters >= size:
            return f"{parameters / size:,.2f}{unit}"
    return f"{parameters:,}"
