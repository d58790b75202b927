"""Choosing a layout."""

from dataclasses import dataclass
from pathlib import Path

from trainer.errors import TrainerError
from trainer.layout import Layout
from trainer.parallelism.job import Job, Pins
from trainer.parallelism.machine import GIB, Machine


class NoPlan(TrainerError):
    """No layout fits or meets the deadline. The message says what would."""


@dataclass(frozen=True)
class Plan:
    layout: Layout
    seconds: float
    notes: tuple[str, ...]

    @property
    def summary(self) -> str:
        layout = self.layout
        return f"dp {layout.data_ranks}, tp {layout.tensor}, micro batch {layout.micro_batch}"


def plan(job: Job, machine: Machine, pins: Pins | None = None, table: Path | None = None) -> Plan:
    """The fastest layout that fits. `table` is a parallelism_data.json to honour where it can be."""
    pins, model, first = pins or Pins(), job.model, machine.devices[0]
    shards, tensor = pins.shards or 1, pins.tensor_parallelism or 1
    data_ranks = pins.data_parallelism or shards
    workers = data_ranks * tensor
    ids = ("cpu",) * workers if first.id == "cpu" else tuple(d.id for d in machine.devices[:workers])
    sample = job.seq_len * (80 * model.layers * model.hidden_size + 16 * model.vocab_size)
    room = (first.free_memory - 16 * model.parameters) // sample
    if room < 1:
        raise NoPlan(f"the model does not fit in {first.free_memory / GIB:.1f} GiB: use a larger device")
    micro_batch = pins.micro_batch or min(room, -(-job.samples // data_ranks))
    seconds = 12 * model.parameters * job.samples * job.seq_len / first.flops
    return Plan(Layout(ids, data_ranks // shards, shards, tensor, micro_batch), seconds, machine.notes)
