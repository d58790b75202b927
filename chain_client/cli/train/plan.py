"""The `plan` command."""

import asyncio
import os
import re
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from chain_client.chain.programs.coordinator.run import Run
from chain_client.cli.common.options import Json, parse_run_id
from chain_client.cli.common.output import aligned, report, warn
from chain_client.cli.common.session import Cluster, chain_command
from chain_client.errors import UserError
from chain_client.protocol.state import InstanceState
from trainer import parallelism
from trainer.parallelism import Job, Machine, ModelShape, Pins, Plan
from trainer.parallelism.estimate import Estimate, amount, describe, duration
from trainer.parallelism.table import TABLE_NAME

T = TypeVar("T", Job, Machine)

DEFAULT_SEQ_LEN, DEFAULT_SAMPLES = 2048, 64
WIDTH, BAR = 80, 40
NEWCOMER = bytes(32)  # a key that no run has on its roster


def parse_size(text: str) -> int:
    size = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *(?:([MGT])(?:I?B)?)?", text.strip().upper())
    if not size:
        raise typer.BadParameter("give a size such as 64G, 512GiB or 2T")
    return int(float(size[1]) * {"M": 2**20, "G": 2**30, "T": 2**40}[size[2] or "G"])


def _job_option(help: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="The job", show_default=False, **options)


def _machine_option(help: str, **options: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="The machine", show_default=False, **options)


def _pin(help: str, **options: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Choices to pin", show_default=False, **options)


@chain_command
def plan(
    cluster: Cluster,
    run_id: Annotated[
        str | None,
        _job_option("A run to join.", "--run-id", "-r", parser=parse_run_id, metavar="ID", envvar="RUN_ID"),
    ] = None,
    model: Annotated[str | None, _job_option("A config.json, its folder, or a name on the hub.")] = None,
    seq_len: Annotated[int | None, _job_option(f"Tokens a sample: the run's, or {DEFAULT_SEQ_LEN}.")] = None,
    batch: Annotated[
        int | None, _job_option(f"Your samples a round: your share, or {DEFAULT_SAMPLES}.")
    ] = None,
    deadline: Annotated[float | None, _job_option("Seconds a round: the run's, or no limit.")] = None,
    allow_path: Annotated[
        list[Path] | None, _job_option("A folder that the run may name.", metavar="DIR")
    ] = None,
    gpus: Annotated[str | None, _machine_option("Another machine, such as 8xH100 or 4090,3090.")] = None,
    device: Annotated[str | None, _machine_option("auto, cpu, mps, cuda, cuda:N or cuda:X,Y,Z.")] = None,
    machines: Annotated[int | None, _machine_option("How many like it, under torchrun.")] = None,
    host_memory: Annotated[
        int | None, _machine_option("Its main memory, such as 256G.", parser=parse_size, metavar="SIZE")
    ] = None,
    data_parallelism: Annotated[int | None, _pin("Replicas x shards.", envvar="DATA_PARALLELISM")] = None,
    tensor_parallelism: Annotated[int | None, _pin("Tensor ranks.", envvar="TENSOR_PARALLELISM")] = None,
    micro_batch_size: Annotated[int | None, _pin("Samples a pass.", envvar="MICRO_BATCH_SIZE")] = None,
    shards: Annotated[int | None, _pin("Data ranks that share one copy of the weights.")] = None,
    parallelism_data: Annotated[Path | None, _pin(f"A {TABLE_NAME} to follow.", readable=False)] = None,
    as_json: Json = False,
) -> None:
    """Show how `train` would use a machine, and why. Downloads no weights."""
    pins = Pins(data_parallelism, tensor_parallelism, micro_batch_size, shards)
    machine = _overridden(_machine(gpus, device), host_memory=host_memory, machines=machines)
    job, config = _job(run_id, model, cluster, tuple(allow_path or ()))
    job = _overridden(job, seq_len=seq_len, samples=batch, deadline=deadline)
    beside = config.with_name(TABLE_NAME)
    chosen = parallelism.plan(job, machine, pins, parallelism_data or (beside if beside.exists() else None))
    if chosen.warning:
        warn(chosen.warning)
    report(as_json, _document(job, machine, chosen), _lines(job, machine, chosen))


def _overridden(value: T, **changes: Any) -> T:
    return replace(value, **{name: change for name, change in changes.items() if change is not None})


def _machine(gpus: str | None, device: str | None) -> Machine:
    if gpus is not None and device is not None:
        raise UserError("--gpus describes another machine and --device picks from this one: give only one")
    return parallelism.discover(device or "auto") if gpus is None else Machine.from_text(gpus)


def _job(
    run_id: str | None, model: str | None, cluster: Cluster, allowed: tuple[Path, ...]
) -> tuple[Job, Path]:
    """With the model's config.json. A model wins over a run, whose id may come from the environment."""
    if model is not None:
        config = _find_config(model)
        return Job(ModelShape.from_config(config), DEFAULT_SEQ_LEN, DEFAULT_SAMPLES), config
    if run_id is None:
        raise UserError("there is nothing to plan for: give --run-id or --model")

    from chain_client.node.access import AccessPolicy
    from chain_client.node.checkpoint.model_source import model_config
    from chain_client.node.training.run_config import job_for, require_trainable

    state, is_local = asyncio.run(_read_run(cluster, run_id))
    require_trainable(state)
    config = model_config(state.coordinator.llm, AccessPolicy(is_local, allowed))
    return job_for(state, NEWCOMER, config), config


async def _read_run(cluster: Cluster, run_id: str) -> tuple[InstanceState, bool]:
    async with cluster.connect() as connection:
        return (await (await Run.find(connection, run_id)).read()).state, await connection.is_local_network()


def _find_config(model: str) -> Path:
    path = Path(os.path.expanduser(model))  # noqa: PTH111 - Path's own raises for an unknown user
    if os.path.exists(path):  # noqa: PTH110 - and for a name that is too long
        return path / "config.json" if path.is_dir() else path
    if model.lower().endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise UserError(
            f"there is no {model}: give a config.json, its folder, or a hub name like owner/model"
        )

    from trainer.models.source import fetch_config

    return fetch_config(model)


def _document(job: Job, machine: Machine, chosen: Plan) -> dict[str, Any]:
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


def _lines(job: Job, machine: Machine, chosen: Plan) -> Iterator[str]:
    estimate, timing = chosen.estimate, chosen.estimate.timing
    limit = f", within {duration(job.deadline)}" if job.deadline else ""
    parts = {"computing": timing.compute, "exchanging": timing.communication, "updating": timing.update}
    host = "enough" if machine.host_memory is None else amount(machine.host_memory)
    rows = {
        "Model": f"{job.model.family}, {_count(job.model.parameters)} parameters",
        "Round": f"{job.samples:,} samples of {job.seq_len:,} tokens{limit}",
        "Machine": f"{machine}, with {host} host memory",
        "Plan": describe(chosen.layout),
        "Time": f"{'very roughly' if estimate.rough else 'about'} {duration(estimate.seconds)}: "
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
        costs = f"  {duration(other.seconds):>8} {amount(other.memory.total):>10}  "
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
    yield f"Memory of each worker: {amount(memory.total)}, of {amount(estimate.usable_memory)} usable"
    for part, size in asdict(memory).items():
        yield f"  {part:<12}{amount(size):>10}  {'#' * round(BAR * size / memory.total)}".rstrip()
    if estimate.host_memory:
        yield f"  {'on the host':<12}{amount(estimate.host_memory):>10}  for all workers"


def _count(parameters: int) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6)):
        if parameters >= size:
            return f"{parameters / size:,.2f}{unit}"
    return f"{parameters:,}"
