"""Settings that the chain accepts, and that its owner would regret."""

import os
from collections.abc import Iterator
from pathlib import Path

from chain_client.protocol.model import LLM, HttpData, HubRepo, LocalData, NumberedFiles
from chain_client.protocol.state import CoordinatorConfig
from chain_client.protocol.suitability import objections
from chain_client.runfile.findings import Finding

_WAITS = ("warmup_time", "max_round_train_time", "round_witness_time", "cooldown_time", "epoch_time")
_RELATIVE = (
    "is a relative path, which each client resolves against its own working directory; make it absolute"
)


def advice(config: CoordinatorConfig, llm: LLM, folder: Path) -> Iterator[Finding]:
    """`folder` is the run file's."""
    for key, message in objections(config, llm):
        yield Finding(key, f"`train` would decline this run: {message}")
    yield from _config_advice(config)
    yield from _location_advice(llm, folder)


def _config_advice(config: CoordinatorConfig) -> Iterator[Finding]:
    if config.total_steps == 1:
        yield Finding("config.total_steps", "steps run from 1 to total_steps - 1, so the run cannot start")
    if config.init_min_clients > config.global_batch_size_end:
        yield Finding(
            "config.init_min_clients", "no epoch can start: at most global_batch_size_end keys may ever join"
        )
    elif config.init_min_clients > config.global_batch_size_start:
        yield Finding(
            "config.global_batch_size_start",
            "is below init_min_clients, and a client with no samples looks absent and can be dropped",
        )
    for name in _WAITS:
        if getattr(config, name) >= 2**63:
            yield Finding(f"config.{name}", "can overflow the chain's clock and lock the run for good")


def _location_advice(llm: LLM, folder: Path) -> Iterator[Finding]:
    checkpoint, data = llm.checkpoint, llm.data_location
    if isinstance(checkpoint, HubRepo) and _is_relative_folder(checkpoint.repo_id, folder):
        yield Finding(f"model.LLM.checkpoint.{checkpoint.variant}.repo_id", _RELATIVE)
    if isinstance(data, LocalData) and not Path(data.path).is_absolute():
        yield Finding("model.LLM.data_location.Local", _RELATIVE)
    files = data.location if isinstance(data, HttpData) else None
    if isinstance(files, NumberedFiles) and files.url_template.count("{}") != 1:
        key = "model.LLM.data_location.Http.location.NumberedFiles.url_template"
        yield Finding(key, "needs exactly one {} for the file's number")


def _is_relative_folder(repo_id: str, folder: Path) -> bool:
    """`owner/name` reads as a repository, unless such a folder is at hand."""
    if not repo_id or Path(repo_id).is_absolute():
        return False
    at_hand = any(os.access(base / repo_id, os.F_OK) for base in (folder, Path()))
    return at_hand or repo_id.startswith((".", "~")) or repo_id.count("/") > 1
