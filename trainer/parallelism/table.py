"""Psyche's parallelism_data.json: {"H100": {"8": {"dp": 8, "tp": 1, "micro_batch_size": 4}}}."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.errors import TrainerError
from trainer.files import read_object
from trainer.parallelism.gpu_specs import find_gpu, named_gpu
from trainer.parallelism.job import Pins
from trainer.parallelism.machine import Machine

_FIELDS = {"dp": "data_parallelism", "tp": "tensor_parallelism", "micro_batch_size": "micro_batch"}


def pins_from_table(path: Path, machine: Machine, pins: Pins) -> Pins:
    """Adds the machine's entry to `pins`. Raises if there is no entry, or if it contradicts `pins`."""
    entry = _entry(read_object(path), machine)
    for key, field in _FIELDS.items():
        value, pinned = entry.get(key), getattr(pins, field)
        if type(value) is not int or not 1 <= value <= 999_999:
            raise TrainerError(f"{key} must be a whole number from 1 to 999,999, with no quotes or decimals")
        if pinned not in (None, value):
            raise TrainerError(f"it sets {key} to {value}, but {pinned} was requested")
    return replace(pins, **{field: entry[key] for key, field in _FIELDS.items()})


def _entry(table: dict[str, Any], machine: Machine) -> dict[str, Any]:
    first, count = machine.devices[0], len(machine.devices) * machine.machines
    if first.kind != "cuda":
        raise TrainerError(f"it is for CUDA devices, and this machine uses {first.id}")
    # Psyche's rule: the first GPU's name, with all H200s as one type and all H100s as another.
    kind = next((short for short in ("H200", "H100") if short in first.name.upper()), first.name)
    same_gpu = (name for name in table if (spec := named_gpu(name)) and spec == find_gpu(first.name))
    counts = table.get(kind if kind in table else next(same_gpu, kind))
    if not isinstance(counts, dict) or not isinstance(entry := counts.get(str(count)), dict):
        raise TrainerError(f'it has no entry for {count} x {kind}: add {{"{kind}": {{"{count}": {{...}}}}}}')
    return entry
