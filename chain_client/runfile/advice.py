"""Warnings about settings that the chain accepts, but that are probably mistakes."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from chain_client.protocol import bloom
from chain_client.protocol.committee import quorum
from chain_client.protocol.model import (
    LLM,
    DataLocation,
    HttpData,
    HubRepo,
    LocalData,
    NumberedFiles,
    PreprocessedData,
    ServerData,
    SingleUrl,
    WeightedHttpData,
)
from chain_client.protocol.state import MAX_CLIENTS, MAX_WITNESSES, CoordinatorConfig
from chain_client.protocol.supported import unsupported_settings
from chain_client.runfile.findings import Finding

_MAX_STALL_RISK = 0.001
_WAITS = ("warmup_time", "max_round_train_time", "round_witness_time", "cooldown_time", "epoch_time")
_RELATIVE = (
    "is a relative path, which each client resolves against its own working directory; make it absolute"
)


def advice(config: CoordinatorConfig, llm: LLM, folder: Path) -> Iterator[Finding]:
    """`folder` is where the run file is."""
    for key, message in unsupported_settings(config, llm):
        yield Finding(key, f"`train` would decline this run: {message}")
    yield from _config_advice(config)
    if isinstance(llm.checkpoint, HubRepo) and _is_relative_folder(llm.checkpoint.repo_id, folder):
        yield Finding(f"model.LLM.checkpoint.{llm.checkpoint.variant}.repo_id", _RELATIVE)
    for key, message in _data_advice(llm.data_location, folder):
        yield Finding(f"model.LLM.data_location.{key}", message)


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
            yield Finding(f"config.{name}", "can overflow the chain's clock and lock the run permanently")
    clients = min(config.global_batch_size_end, MAX_CLIENTS)  # the most that can join
    if config.witness_nodes and (risk := stall_risk(clients, config.witness_nodes)) > _MAX_STALL_RISK:
        # The quorum rounds down, so one witness more can be riskier.
        enough = 1 + max(n for n in range(1, MAX_WITNESSES) if stall_risk(clients, n) > _MAX_STALL_RISK)
        yield Finding(
            "config.witness_nodes",
            f"is too low for the {clients} clients that may join: if one misses a round, a Bloom filter "
            f"false positive stalls the epoch {risk:.1%} of the time; use 0, or at least {enough}",
        )


def stall_risk(clients: int, witnesses: int) -> float:
    """The chance that a quorum of Bloom filters holds an absent client, whose result everyone then awaits."""
    false_positive = (1 - math.exp(-bloom.KEYS * (clients - 1) / bloom.BITS)) ** bloom.KEYS
    # Each witness draws its own hash keys, so their false positives are independent.
    return sum(
        math.comb(witnesses, wrong) * false_positive**wrong * (1 - false_positive) ** (witnesses - wrong)
        for wrong in range(quorum(witnesses, witnesses), witnesses + 1)
    )


def _data_advice(data: DataLocation, folder: Path) -> Iterator[tuple[str, str]]:
    match data:
        case LocalData(path) if not Path(path).is_absolute():
            yield "Local", _RELATIVE
        case PreprocessedData(source) if _is_relative_folder(source, folder):
            yield "Preprocessed", _RELATIVE
        case ServerData(address) if not re.fullmatch(r"[^/]+:\d+", address.strip()):
            yield "Server", "is not host:port"
        case WeightedHttpData(url):
            yield from _url_advice("WeightedHttp", url)
        case HttpData(SingleUrl(url)):
            yield from _url_advice("Http.location.SingleUrl", url)
        case HttpData(NumberedFiles(template)):
            key = "Http.location.NumberedFiles.url_template"
            yield from _url_advice(key, template)
            if template.count("{}") != 1:
                yield key, "needs exactly one {} for the file's number"


def _url_advice(key: str, url: str) -> Iterator[tuple[str, str]]:
    if not url.strip().lower().startswith(("http://", "https://")):
        yield key, "is not an http:// or https:// URL"


def _is_relative_folder(repo_id: str, folder: Path) -> bool:
    """`owner/name` reads as a repository, unless such a folder exists."""
    if not repo_id or Path(repo_id).is_absolute():
        return False
    exists = any(os.access(base / repo_id, os.F_OK) for base in (folder, Path()))
    return exists or repo_id.startswith((".", "~")) or repo_id.count("/") > 1
