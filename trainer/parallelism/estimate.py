"""What one layout would cost this project's engine."""

from dataclasses import dataclass, replace

from trainer.layout import Layout
from trainer.parallelism.constants import FITTED
from trainer.parallelism.cost_profile import Workload, engine_recipe
from trainer.parallelism.hardware import Hardware
from trainer.parallelism.job import Job
from trainer.parallelism.machine import GIB, MIB
from trainer.parallelism.memory import Memory, peak_memory
from trainer.parallelism.speed import Timing, step_time

# A client's machines are taken to share 100 Gb/s Ethernet, not the fabric of the published runs.
CONSTANTS = replace(FITTED, network_gb_per_s=12.5)
HOST_MEMORY_PER_WORKER = {"cuda": 2 * GIB, "mps": GIB // 2, "cpu": 0}  # on the CPU it is in the peak


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    memory: Memory
    usable_memory: int  # bytes, on the device that has least
    host_memory: int  # bytes on each machine, beside the devices' own
    timing: Timing
    rough: bool  # the speed is a guess: of a CPU, MPS, an unknown or busy card, or a network

    @property
    def seconds(self) -> float:
        return self.timing.total

    @property
    def fits_devices(self) -> bool:
        return self.memory.total <= self.usable_memory

    def fits(self, host_memory: int | None) -> bool:
        return self.fits_devices and (host_memory is None or self.host_memory <= host_memory)


def estimate(job: Job, hardware: Hardware, layout: Layout) -> Estimate:
    model = job.model
    work = Workload(model, engine_recipe(model, hardware), layout, job.seq_len, job.samples)
    host_memory = len(layout.devices) * HOST_MEMORY_PER_WORKER[hardware.kind]
    if hardware.kind == "cuda":  # weights are loaded and saved through the host, a tensor at a time
        host_memory += 8 * model.largest_tensor
    if layout.host_state:
        host_memory += work.recipe.optimizer * model.parameters // layout.machines
    if layout.host_gradients:
        host_memory += round(work.recipe.gradients * work.worker_parameters * len(layout.devices))
    return Estimate(
        layout=layout,
        memory=peak_memory(work, CONSTANTS),
        usable_memory=hardware.usable_memory(CONSTANTS),
        host_memory=host_memory,
        timing=step_time(work, hardware, CONSTANTS),
        rough=not hardware.speed_known or layout.machines > 1,
    )


def describe(layout: Layout) -> str:
    """Such as "2 replicas x 4 shards, micro batch 2, activation checkpointing"."""
    axes = ((layout.replicas, "replicas"), (layout.shards, "shards"), (layout.tensor, "tensor ranks"))
    parts = [" x ".join(f"{count} {name}" for count, name in axes if count > 1) or "1 worker"]
    parts.append(f"micro batch {layout.micro_batch}")
    if layout.activation_checkpointing:
        parts.append("activation checkpointing")
    if layout.host_state:
        parts.append(f"state {'and gradients ' if layout.host_gradients else ''}in host memory")
    return ", ".join(parts)


def amount(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"


def duration(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"
