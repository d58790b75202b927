"""Upstream's parallelism_data.json: {"H100": {"8": {"dp": 8, "tp": 1, "micro_batch_size": 4}}}."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.errors import TrainerError
from trainer.files import read_object
from trainer.parallelism.gpu_specs import find_gpu, named_gpu
from trainer.parallelism.job import Pins
from trainer.parallelism.machine import Machine

TABLE_NAME = "parallelism_data.json"
_FIELDS = {"dp": "data_parallelism", "tp": "tensor_parallelism", "micro_batch_size": "micro_batch"}


def pins_from_table(path: Path, machine: Machine, pins: Pins) -> Pins:
    """`pins` with the machine's entry added. Raises if there is none, or if it contradicts them."""
    entry = _normalised(_entry(read_object(path), machine), "the entry")
    values: dict[str, Any] = {}
    for key, field in _FIELDS.items():
        digits = re.fullmatch(r"([1-9][0-9]{0,5})(\.0)?", str(entry.get(key)).strip())  # 4, 4.0 or "4"
        if not digits:
            raise TrainerError(f"its {key} for this machine must be a whole number from 1 to 999,999")
        value, pinned = int(digits[1]), getattr(pins, field)
        if pinned not in (None, value):
            raise TrainerError(f"its {key} is {value}, but {pinned} was asked for")
        values[field] = value
    return replace(pins, **values)


def _entry(table: dict[str, Any], machine: Machine) -> Any:
    first, count = machine.devices[0], len(machine.devices) * machine.machines
    if not first.id.startswith("cuda"):
        raise TrainerError(f"it is for CUDA devices, and this is {first.id}")
    # Upstream's rule: the first card's name, with all H200s as one type and all H100s as another.
    kind = next((short for short in ("H200", "H100") if short in first.name.upper()), first.name)
    kinds = _normalised(table, "the file")
    same_card = (name for name in kinds if (card := named_gpu(name)) and card == find_gpu(first.name))
    name = kind.lower() if kind.lower() in kinds else next(same_card, None)
    counts = {} if name is None else _normalised(kinds[name], f"its value for {kind}")
    if str(count) not in counts:
        raise TrainerError(f"it has no entry for {count} x {kind}")
    return counts[str(count)]


def _normalised(value: Any, what: str) -> dict[str, Any]:
    """Keys in lower case, without stray spaces."""
    if not isinstance(value, dict):
        raise TrainerError(f"{what} must be a JSON object")
    tidy = {" ".join(key.lower().split()): item for key, item in value.items()}
    if len(tidy) < len(value):
        raise TrainerError(f"{what} has keys that differ only in case or spaces")
    return tidy
