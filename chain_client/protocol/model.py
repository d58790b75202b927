"""What a run trains: the model's source, its data, its schedule and its optimizer.

Fields are in Borsh order, and the members of each enum and union are in tag order.
"""

from dataclasses import dataclass
from enum import StrEnum

from chain_client.protocol.tagged_enum import Variant


class LLMArchitecture(StrEnum):
    HfLlama = "HfLlama"
    HfDeepseek = "HfDeepseek"
    HfAuto = "HfAuto"
    Torchtitan = "Torchtitan"


class LLMTrainingDataType(StrEnum):
    Pretraining = "Pretraining"
    Finetuning = "Finetuning"


class TokenSize(StrEnum):
    TwoBytes = "TwoBytes"
    FourBytes = "FourBytes"


@dataclass(frozen=True)
class HubRepo:
    repo_id: str
    revision: str | None = None


@dataclass(frozen=True)
class GcsRepo:
    bucket: str
    prefix: str | None = None


class EphemeralCheckpoint(Variant, name="Ephemeral"): ...


class DummyCheckpoint(HubRepo, Variant, name="Dummy"): ...


class HubCheckpoint(HubRepo, Variant, name="Hub"): ...


class P2PCheckpoint(HubRepo, Variant, name="P2P"): ...


class GcsCheckpoint(GcsRepo, Variant, name="Gcs"): ...


class P2PGcsCheckpoint(GcsRepo, Variant, name="P2PGcs"): ...


CheckpointLocation = (
    EphemeralCheckpoint | DummyCheckpoint | HubCheckpoint | P2PCheckpoint | GcsCheckpoint | P2PGcsCheckpoint
)


def location_of(place: HubRepo | GcsRepo) -> str:
    if isinstance(place, GcsRepo):
        return f"gs://{place.bucket}/{place.prefix or ''}"
    return f"{place.repo_id}@{place.revision}" if place.revision else place.repo_id


def describe_checkpoint(checkpoint: CheckpointLocation) -> str:
    if isinstance(checkpoint, HubRepo | GcsRepo):
        return f"{checkpoint.variant} {location_of(checkpoint)}"
    return checkpoint.variant


class SingleUrl(Variant, name="SingleUrl", bare=True):
    url: str


class NumberedFiles(Variant, name="NumberedFiles"):
    url_template: str
    start_index: int
    n_left_pad_zeros: int
    num_files: int


class GcpFiles(Variant, name="Gcp"):
    bucket_name: str
    filter_directory: str


HttpLocation = SingleUrl | NumberedFiles | GcpFiles


class DontShuffle(Variant, name="DontShuffle"): ...


class Seeded(Variant, name="Seeded", bare=True):
    seed: bytes


Shuffle = DontShuffle | Seeded


class DummyData(Variant, name="Dummy"): ...


class ServerData(Variant, name="Server", bare=True):
    address: str


class LocalData(Variant, name="Local", bare=True):
    path: str


class HttpData(Variant, name="Http"):
    location: HttpLocation
    token_size_in_bytes: TokenSize
    shuffle: Shuffle


class WeightedHttpData(Variant, name="WeightedHttp", bare=True):
    url: str


class PreprocessedData(Variant, name="Preprocessed", bare=True):
    source: str


DataLocation = DummyData | ServerData | LocalData | HttpData | WeightedHttpData | PreprocessedData


class ConstantLR(Variant, name="Constant"):
    base_lr: float
    warmup_init_lr: float
    warmup_steps: int


class LinearLR(Variant, name="Linear"):
    base_lr: float
    warmup_init_lr: float
    final_lr: float
    warmup_steps: int
    total_steps: int


class CosineLR(Variant, name="Cosine"):
    base_lr: float
    warmup_init_lr: float
    final_lr: float
    warmup_steps: int
    total_steps: int


class WarmupStableDecayLR(Variant, name="WarmupStableDecay"):
    base_lr: float
    warmup_init_lr: float
    cosine_decay_final_lr: float
    linear_decay_final_lr: float
    warmup_steps: int
    stable_steps: int
    cosine_decay_steps: int
    linear_decay_steps: int


LearningRateSchedule = ConstantLR | LinearLR | CosineLR | WarmupStableDecayLR


class DummyOptimizer(Variant, name="Dummy"): ...


class AdamWOptimizer(Variant, name="AdamW"):
    betas: tuple[float, float]
    weight_decay: float
    eps: float
    clip_grad_norm: float | None


class DistroOptimizer(Variant, name="Distro"):
    clip_grad_norm: float | None
    weight_decay: float | None
    compression_decay: float
    compression_topk: int
    compression_chunk: int
    quantize_1bit: bool


OptimizerDefinition = DummyOptimizer | AdamWOptimizer | DistroOptimizer


@dataclass(frozen=True)
class LLM:
    max_seq_len: int
    cold_start_warmup_steps: int
    architecture: LLMArchitecture
    checkpoint: CheckpointLocation
    data_type: LLMTrainingDataType
    data_location: DataLocation
    lr_schedule: LearningRateSchedule
    optimizer: OptimizerDefinition


@dataclass(frozen=True)
class Model:
    """On chain this is an enum, and `LLM` its only variant."""

    LLM: LLM
