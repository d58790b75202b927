"""The coordinator program's own checks, on values in plain form.

A value that is None was already found invalid, and the rules that need it are skipped.
"""

from collections.abc import Iterator
from typing import Any

from chain_client.protocol.state import MAX_CLIENTS, MAX_WITNESSES
from chain_client.runfile.findings import Finding

_ABOVE_ZERO = (
    "config.max_round_train_time",
    "config.round_witness_time",
    "config.cooldown_time",
    "config.waiting_for_members_extra_time",
    "config.total_steps",
    "config.min_clients",
    "config.global_batch_size_start",
    "model.LLM.max_seq_len",
    "model.LLM.data_location.Http.location.NumberedFiles.num_files",
)
_NOT_EMPTY = (
    "model.LLM.checkpoint.Hub.repo_id",
    "model.LLM.checkpoint.P2P.repo_id",
    "model.LLM.checkpoint.Gcs.bucket",
    "model.LLM.checkpoint.P2PGcs.bucket",
    "model.LLM.data_location.Server",
    "model.LLM.data_location.WeightedHttp",
    "model.LLM.data_location.Preprocessed",
    "model.LLM.data_location.Http.location.SingleUrl",
    "model.LLM.data_location.Http.location.NumberedFiles.url_template",
    "model.LLM.data_location.Http.location.Gcp.bucket_name",
)
_REFUSED_VARIANTS = (("model.LLM.checkpoint", "Ephemeral", "Hub"), ("model.LLM.optimizer", "Dummy", "Distro"))
# A key of [config], and the key or number that bounds it.
_BELOW = (("warmup_time", "epoch_time"), ("max_round_train_time", "epoch_time"))
_AT_MOST: tuple[tuple[str, str | int], ...] = (
    ("min_clients", "init_min_clients"),
    ("init_min_clients", MAX_CLIENTS),
    ("global_batch_size_start", "global_batch_size_end"),
    ("witness_nodes", "min_clients"),
    ("witness_nodes", MAX_WITNESSES),
)


def broken_rules(run: dict[str, Any]) -> Iterator[Finding]:
    """`run` holds `config` and `model`."""
    for key in _ABOVE_ZERO:
        if _at(run, key) == 0:
            yield Finding(key, "must be above 0")
    yield from _broken_bounds(run["config"] or {})
    for key in _NOT_EMPTY:
        if _at(run, key) == "":
            yield Finding(key, "must not be empty")
    for key, refused, instead in _REFUSED_VARIANTS:
        if _at(run, key) == refused:
            yield Finding(key, f"the chain refuses {refused}; use {instead}")
    yield from _broken_cold_start(run)


def _broken_bounds(config: dict[str, Any]) -> Iterator[Finding]:
    for relation, margin, pairs in (("below", 1, _BELOW), ("at most", 0, _AT_MOST)):
        for name, bound in pairs:
            value, limit = config.get(name), config.get(bound) if isinstance(bound, str) else bound
            if value is not None and limit is not None and value + margin > limit:
                shown = f"config.{bound} ({limit})" if isinstance(bound, str) else bound
                yield Finding(f"config.{name}", f"is {value}, and must be {relation} {shown}")


def _broken_cold_start(run: dict[str, Any]) -> Iterator[Finding]:
    key = "model.LLM.cold_start_warmup_steps"
    steps, epoch = _at(run, key), _at(run, "config.epoch_time")
    warmup, round_time = _at(run, "config.warmup_time"), _at(run, "config.max_round_train_time")
    if not (steps and epoch and round_time) or warmup is None or warmup >= epoch:
        return
    if steps > (rounds := (epoch - warmup) // round_time):
        formula = "(epoch_time - warmup_time) / max_round_train_time"
        yield Finding(key, f"is {steps}, and must be at most {rounds}, which is {formula}")


def _at(value: Any, key: str) -> Any:
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value
