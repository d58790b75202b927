"""Messages that say why no layout works, and what would."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainer.parallelism.estimate import Estimate, describe, format_bytes, format_seconds
from trainer.parallelism.job import Job, Pins
from trainer.parallelism.machine import Machine
from trainer.parallelism.search import MAX_CPU_WORKERS, candidate_layouts, ranked

# Machines to suggest, the smallest first.
SUGGESTED_MACHINES = ("RTX 4090", "2xRTX 4090", "H100", "2xH100", "4xH100", "8xH100", "8xH200", "8xB200")


def impossible_pins(job: Job, machine: Machine, pins: Pins) -> str:
    model, tensor, workers = job.model, pins.tensor_parallelism or 1, pins.least_workers
    on_cpu = machine.devices[0].kind == "cpu"
    present = MAX_CPU_WORKERS if on_cpu else len(machine.devices) * machine.machines
    if model.max_tensor == 1 < tensor:
        return f"this {model.family} model cannot use tensor parallelism: omit it to use FSDP"
    if model.max_tensor % tensor:
        return (
            f"a tensor parallelism of {tensor} does not divide the model's key-value heads and MLP: "
            f"use a divisor of {model.max_tensor}"
        )
    if workers > present:
        limit = f"at most {present} can run on the CPU" if on_cpu else f"this is {machine}"
        return f"the requested parallelism needs {workers} workers, but {limit}: lower it, or omit it"
    return (
        f"the requested parallelism is impossible on {machine}, since every machine needs the same number "
        "of workers and tensor parallelism must stay within a machine: omit it"
    )


def too_large(job: Job, machine: Machine, pins: Pins, tried: Sequence[Estimate]) -> str:
    short_of_host = [candidate for candidate in tried if candidate.fits_devices]
    if short_of_host and machine.host_memory is not None:
        least = min(candidate.host_memory for candidate in short_of_host)
        available = format_bytes(machine.host_memory)
        cause = f"it needs {format_bytes(least)} of host memory, and {available} is available"
        fixes = [f"with {format_bytes(least - machine.host_memory)} more host memory"]
    else:
        closest = min(tried, key=lambda candidate: candidate.memory.total / candidate.usable_memory)
        cause = (
            f"at best ({describe(closest.layout)}) a worker needs {format_bytes(closest.memory.total)}, "
            f"and {format_bytes(closest.usable_memory)} is usable"
        )
        fixes = []
    fixes += _other_setups(job, machine, pins)
    return f"the model does not fit on {machine}: {cause}. {_advice('It would fit', fixes)}"


def too_slow(job: Job, machine: Machine, pins: Pins, best: Estimate, deadline: float) -> str:
    fixes = _other_setups(job, machine, pins)
    if samples := _most_samples(job, machine, pins, best, deadline):
        fixes.append(f"with at most {samples} samples for this client, as in a run with more clients")
    return (
        f"a batch of {job.samples} samples takes about {format_seconds(best.seconds)} on {machine}, but a "
        f"round allows {format_seconds(deadline)}. {_advice('It would meet the deadline', fixes)}"
    )


def _advice(opening: str, fixes: Sequence[str]) -> str:
    if not fixes:
        return f"No single machine up to {SUGGESTED_MACHINES[-1]} is enough: use several, with torchrun"
    return f"{opening} {', or '.join(fixes)}"


def _other_setups(job: Job, machine: Machine, pins: Pins) -> list[str]:
    if pins != Pins() and (free := _solve(job, machine, Pins())):
        return [f"as {describe(free.layout)}, if the parallelism were left to the planner"]
    for other in _larger_machines(machine):
        if found := _solve(job, other, Pins()):
            host = (
                f" with {format_bytes(found.host_memory)} of host memory" if found.layout.host_state else ""
            )
            return [f"on {other}{host}"]
    return []


def _larger_machines(machine: Machine) -> Iterator[Machine]:
    """More of the same GPU first, then common ones."""
    first = machine.devices[0]
    if first.kind == "cuda":
        for count in (count for count in (2, 4, 8) if count > len(machine.devices)):
            ids = [f"cuda:{index}" for index in range(count)]
            peers = frozenset(ids if first.nvlink else ())
            yield Machine(tuple(replace(first, id=name, nvlink_peers=peers) for name in ids))
    yield from (other for other in map(Machine.from_text, SUGGESTED_MACHINES) if str(other) != str(machine))


def _most_samples(job: Job, machine: Machine, pins: Pins, best: Estimate, deadline: float) -> int:
    """About the most samples that meet the deadline, or 0. The optimizer step takes a fixed time."""
    samples = int(job.samples * (deadline - best.timing.update) / (best.seconds - best.timing.update))
    tries = (int(samples * part) for part in (0.95, 0.75, 0.4))
    return next(
        (share for share in tries if share > 0 and _solve(replace(job, samples=share), machine, pins)), 0
    )


def _solve(job: Job, machine: Machine, pins: Pins) -> Estimate | None:
    fitting = ranked(candidate_layouts(job, machine, pins), machine.host_memory)
    return fitting[0] if fitting and (job.deadline is None or fitting[0].seconds <= job.deadline) else None
