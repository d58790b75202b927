"""The coordinator account's bytes: a C layout, in which padding and unused slots may hold garbage."""

import hashlib
from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from typing import Any, TypeAlias

import construct as c
from construct import Bytes, Flag, Float32l, Float64l, Int8ul, Int16ul, Int32ul, Int64ul, Padding

from chain_client.errors import UserError
from chain_client.protocol import model, state
from chain_client.protocol.bloom import KEYS, WORDS, Bloom

ACCOUNT_SIZE = 119_160
ACCOUNT_VERSION = 1
DISCRIMINATOR = hashlib.sha256(b"account:CoordinatorAccount").digest()[:8]
_VERSION_0_SIZE = 119_072

Field: TypeAlias = "c.Construct[Any, Any]"


class AccountError(UserError, ValueError):
    """The bytes are not a coordinator account that this client can read."""


def _mapped(field: Field, convert: Callable[[Any], Any]) -> Field:
    return c.ExprAdapter(field, lambda value, _: convert(value), lambda value, _: value)


def _record(cls: Callable[..., Any], *fields: Field) -> Field:
    names = [field.name for field in fields if field.name]
    return _mapped(c.Struct(*fields), lambda parsed: cls(**{name: parsed[name] for name in names}))


def _text(size: int) -> Field:
    # The program does not check UTF-8.
    return _mapped(Bytes(size), lambda raw: raw.partition(b"\0")[0].decode(errors="replace"))


def _array(count: int, item: Field) -> Field:
    return _mapped(c.Array(count, item), tuple)


def _list(capacity: int, item: Field) -> Field:
    """Every slot, then the length. Only the live slots are decoded."""
    size = item.sizeof()
    # An update changes one entry of hundreds, and entries are frozen, so they can be shared.
    entry = lru_cache(maxsize=4 * capacity)(item.parse)

    def live(parsed: Any) -> tuple[Any, ...]:
        if parsed.length > capacity:
            raise c.RangeError(f"a list of {capacity} slots claims {parsed.length} entries")
        return tuple(
            entry(parsed.slots[start : start + size]) for start in range(0, parsed.length * size, size)
        )

    return _mapped(c.Struct("slots" / Bytes(capacity * size), "length" / Int64ul), live)


def _union(size: int, tag: Field, *variants: Field) -> Field:
    chosen = c.Switch(c.this.tag, dict(enumerate(variants)), default=c.Error)
    return c.Padded(size, c.FocusedSeq("value", "tag" / tag, "value" / chosen))


def _option(tag: Field, value: Field) -> Field:
    return _union(tag.sizeof() + value.sizeof(), tag, c.Pass, value)


def _enum(cls: type[Enum], tag: Field) -> Field:
    return c.Mapping(tag, {member: number for number, member in enumerate(cls)})


_TAG_ALIGNED_8 = c.Padded(8, Int32ul)
_OPTIONAL_TEXT = _option(Int8ul, _text(64))
_OPTIONAL_F32 = _option(Int32ul, Float32l)

# Rust's compiler put the option first in these two, although Borsh has it last.
_HUB = ("revision" / _OPTIONAL_TEXT, "repo_id" / _text(64))
_GCS = ("prefix" / _OPTIONAL_TEXT, "bucket" / _text(64))
_CHECKPOINT = _union(
    136,
    Int32ul,
    _record(model.EphemeralCheckpoint),
    _record(model.DummyCheckpoint, *_HUB),
    _record(model.HubCheckpoint, *_HUB),
    _record(model.P2PCheckpoint, *_HUB),
    _record(model.GcsCheckpoint, *_GCS),
    _record(model.P2PGcsCheckpoint, *_GCS),
)

_HTTP_LOCATION = _union(
    260,
    Int32ul,
    _mapped(_text(192), model.SingleUrl),
    _record(
        model.NumberedFiles,
        "url_template" / _text(64),
        "start_index" / Int32ul,
        "n_left_pad_zeros" / c.Padded(4, Int8ul),
        "num_files" / Int32ul,
    ),
    _record(model.GcpFiles, "bucket_name" / _text(64), "filter_directory" / _text(192)),
)
_DATA_LOCATION = _union(
    304,
    Int32ul,
    _record(model.DummyData),
    _mapped(_text(64), model.ServerData),
    _mapped(_text(192), model.LocalData),
    _record(
        model.HttpData,
        "location" / _HTTP_LOCATION,
        "token_size_in_bytes" / _enum(model.TokenSize, Int32ul),
        "shuffle" / _union(36, Int32ul, _record(model.DontShuffle), _mapped(Bytes(32), model.Seeded)),
    ),
    _mapped(_text(192), model.WeightedHttpData),
    _mapped(_text(192), model.PreprocessedData),
)

_RATES = ("base_lr" / Float64l, "warmup_init_lr" / Float64l)
_DECAY = (*_RATES, "final_lr" / Float64l, "warmup_steps" / Int32ul, "total_steps" / Int32ul)
_SCHEDULE = _union(
    56,
    _TAG_ALIGNED_8,
    _record(model.ConstantLR, *_RATES, "warmup_steps" / Int32ul),
    _record(model.LinearLR, *_DECAY),
    _record(model.CosineLR, *_DECAY),
    _record(
        model.WarmupStableDecayLR,
        *_RATES,
        "cosine_decay_final_lr" / Float64l,
        "linear_decay_final_lr" / Float64l,
        "warmup_steps" / Int32ul,
        "stable_steps" / Int32ul,
        "cosine_decay_steps" / Int32ul,
        "linear_decay_steps" / Int32ul,
    ),
)

_OPTIMIZER = _union(
    32,
    Int32ul,
    _record(model.DummyOptimizer),
    _record(
        model.AdamWOptimizer,
        "betas" / _array(2, Float32l),
        "weight_decay" / Float32l,
        "eps" / Float32l,
        "clip_grad_norm" / _OPTIONAL_F32,
    ),
    _record(
        model.DistroOptimizer,
        "clip_grad_norm" / _OPTIONAL_F32,
        "weight_decay" / _OPTIONAL_F32,
        "compression_decay" / Float32l,
        "compression_topk" / Int16ul,
        "compression_chunk" / Int16ul,
        "quantize_1bit" / Flag,
    ),
)

_LLM = _record(
    model.LLM,
    "max_seq_len" / Int32ul,
    "cold_start_warmup_steps" / Int32ul,
    "architecture" / _enum(model.LLMArchitecture, Int32ul),
    "checkpoint" / _CHECKPOINT,
    "data_type" / _enum(model.LLMTrainingDataType, Int32ul),
    "data_location" / _DATA_LOCATION,
    "lr_schedule" / _SCHEDULE,
    "optimizer" / _OPTIMIZER,
)

_CONFIG = _record(
    state.CoordinatorConfig,
    "warmup_time" / Int64ul,
    "cooldown_time" / Int64ul,
    "max_round_train_time" / Int64ul,
    "round_witness_time" / Int64ul,
    "global_batch_size_warmup_tokens" / Int64ul,
    "epoch_time" / Int64ul,
    "total_steps" / Int32ul,
    "init_min_clients" / Int16ul,
    "min_clients" / Int16ul,
    "witness_nodes" / Int16ul,
    "global_batch_size_start" / Int16ul,
    "global_batch_size_end" / Int16ul,
    "verification_percent" / Int8ul,
    "waiting_for_members_extra_time" / Int8ul,
)

_BLOOM = _record(Bloom, "keys" / _array(KEYS, Int64ul), "bits" / _array(WORDS, Int64ul))
_PROOF = _record(state.WitnessProof, "position" / Int64ul, "index" / Int64ul, "witness" / Int8ul, Padding(7))
_WITNESS = _record(
    state.Witness,
    "proof" / _PROOF,
    "participant_bloom" / _BLOOM,
    "broadcast_bloom" / _BLOOM,
    "broadcast_merkle" / Bytes(32),
)
_ROUND = _record(
    state.Round,
    "witnesses" / _list(state.MAX_WITNESSES, _WITNESS),
    "data_index" / Int64ul,
    "random_seed" / Int64ul,
    "height" / Int32ul,
    "clients_len" / Int16ul,
    "tie_breaker_tasks" / Int16ul,
)

_IDENTITY = _mapped(Bytes(64), lambda keys: state.NodeIdentity(keys[:32], keys[32:]))
_EPOCH_CLIENT = _record(
    state.EpochClient,
    "id" / _IDENTITY,
    "state" / _enum(state.ClientState, c.Padded(4, Int8ul)),
    "exited_height" / Int32ul,
)
_EPOCH_STATE = _record(
    state.EpochState,
    "rounds" / _array(state.STORED_ROUNDS, _ROUND),
    "clients" / _list(state.MAX_CLIENTS, _EPOCH_CLIENT),
    "exited_clients" / _list(state.MAX_CLIENTS, _EPOCH_CLIENT),
    "rounds_head" / c.OneOf(Int32ul, range(state.STORED_ROUNDS)),
    "start_step" / Int32ul,
    "last_step" / c.Padded(8, Int32ul),
    "start_timestamp" / Int64ul,
    "first_round" / Flag,
    "cold_start_epoch" / Flag,
    Padding(6),
)

_PROGRESS = _record(
    state.CoordinatorProgress,
    "epoch" / c.Padded(4, Int16ul),
    "step" / Int32ul,
    "epoch_start_data_index" / Int64ul,
)
_COORDINATOR = _record(
    state.Coordinator,
    "run_id" / _text(32),
    "run_state" / _enum(state.RunState, c.Padded(8, Int8ul)),
    "model" / _union(552, _TAG_ALIGNED_8, _mapped(_LLM, model.Model)),
    "config" / _CONFIG,
    "progress" / _PROGRESS,
    "epoch_state" / _EPOCH_STATE,
    "run_state_start_unix_timestamp" / Int64ul,
    "pending_pause" / Flag,
    Padding(7),
)

_ROSTER_CLIENT = _record(
    state.RosterClient,
    "id" / _IDENTITY,
    "_unused" / Bytes(8),
    "earned" / Int64ul,
    "slashed" / Int64ul,
    "active" / Int64ul,
)
_EPOCH_RATES = _record(
    state.EpochRates, "earning_rate_total_shared" / Int64ul, "slashing_rate_per_client" / Int64ul
)
_CLIENTS_STATE = _record(
    state.ClientsState,
    "clients" / _list(state.MAX_CLIENTS, _ROSTER_CLIENT),
    "next_active" / Int64ul,
    "current_epoch_rates" / _EPOCH_RATES,
    "future_epoch_rates" / _EPOCH_RATES,
)

_METADATA = _record(
    state.RunMetadata,
    "name" / _text(64),
    "description" / _text(280),
    "num_parameters" / Int64ul,
    "vocab_size" / Int64ul,
)
_INSTANCE_STATE = _record(
    state.InstanceState,
    "metadata" / _METADATA,
    "coordinator" / _COORDINATOR,
    "clients_state" / _CLIENTS_STATE,
    "is_warmup_first_tick" / Flag,
    "is_training_first_tick" / Flag,
    "client_version" / _text(96),
    Padding(6),
)
_ACCOUNT = _record(
    state.CoordinatorAccount, Padding(8), "version" / Int64ul, "state" / _INSTANCE_STATE, "nonce" / Int64ul
)


def decode_coordinator(data: bytes) -> state.CoordinatorAccount:
    """The coordinator account in `data`. Raises a `ValueError` that says why, if it holds none."""
    if data[:8] != DISCRIMINATOR[: len(data)]:
        raise AccountError("this is not a coordinator account (wrong discriminator): check its address")
    if len(data) == _VERSION_0_SIZE:
        raise AccountError(
            f"this coordinator account has the old version 0 layout ({len(data)} bytes), and only version "
            f"{ACCOUNT_VERSION} ({ACCOUNT_SIZE} bytes) can be read: ask the owner to create the run again"
        )
    if len(data) < ACCOUNT_SIZE:
        raise AccountError(
            f"the coordinator account is truncated, {len(data)} bytes of {ACCOUNT_SIZE}: "
            "read it again, or from another RPC endpoint"
        )
    version = Int64ul.parse(data[8:16])
    if version != ACCOUNT_VERSION or len(data) != ACCOUNT_SIZE:
        raise AccountError(
            f"the coordinator account is version {version} with {len(data)} bytes, and this client reads "
            f"version {ACCOUNT_VERSION} with {ACCOUNT_SIZE}: upgrade chain-client"
        )
    try:
        account: state.CoordinatorAccount = _ACCOUNT.parse(data)
    except c.ConstructError as error:
        where = (error.path or "a list").removeprefix("(parsing) -> ").replace(" -> ", ".")
        raise AccountError(
            f"the coordinator account holds an impossible value in {where}: try another RPC endpoint"
        ) from error
    return account
