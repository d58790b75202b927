"""What real probe steps measured, kept between runs to correct the estimates."""

import contextlib
import hashlib
import json
import tempfile
from importlib import metadata
from pathlib import Path

import platformdirs

from trainer.layout import Layout
from trainer.parallelism.job import Job
from trainer.parallelism.machine import Machine

VERSION = 1


def record_probe(job: Job, machine: Machine, layout: Layout, seconds: float, peak_bytes: int) -> None:
    """Remember what `Engine.probe` measured. A cache that cannot be written is no reason to stop."""
    key = repr((job.model, job.seq_len, str(machine), layout, metadata.version("torch")))
    folder = Path(platformdirs.user_cache_dir("chain-client")) / "probes"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            json.dump({"version": VERSION, "seconds": seconds, "peak_bytes": peak_bytes}, file)
        Path(file.name).replace(folder / f"{hashlib.sha256(key.encode()).hexdigest()}.json")
