"""The coordinator account, as frozen values. Enum members are in tag order."""

from dataclasses import dataclass
from enum import StrEnum

from chain_client.protocol.bloom import Bloom
from chain_client.protocol.model import LLM, Model

MAX_CLIENTS = 256
MAX_WITNESSES = 32
STORED_ROUNDS = 4


class RunState(StrEnum):
    """The run's phase."""

    Uninitialized = "Uninitialized"
    WaitingForMembers = "WaitingForMembers"
    Warmup = "Warmup"
    RoundTrain = "RoundTrain"
    RoundWitness = "RoundWitness"
    Cooldown = "Cooldown"
    Finished = "Finished"
    Paused = "Paused"

    @property
    def halted(self) -> bool:
        return self in (RunState.Uninitialized, RunState.Paused, RunState.Finished)

    @property
    def in_round(self) -> bool:
        return self in (RunState.RoundTrain, RunState.RoundWitness)

    @property
    def in_epoch(self) -> bool:
        return self.in_round or self is RunState.Warmup

    @property
    def has_members(self) -> bool:
        """Between epochs the account still lists the clients of the last one."""
        return self.in_epoch or self is RunState.Cooldown


class ClientState(StrEnum):
    Healthy = "Healthy"
    Dropped = "Dropped"
    Withdrawn = "Withdrawn"
    Ejected = "Ejected"


@dataclass(frozen=True)
class NodeIdentity:
    """A client's two public keys. The chain tells clients apart by `signer` alone."""

    signer: bytes
    p2p_identity: bytes


@dataclass(frozen=True)
class EpochClient:
    id: NodeIdentity
    state: ClientState
    exited_height: int


@dataclass(frozen=True)
class RosterClient:
    id: NodeIdentity
    _unused: bytes
    earned: int
    slashed: int
    active: int


@dataclass(frozen=True)
class WitnessProof:
    position: int
    index: int
    witness: int


@dataclass(frozen=True)
class Witness:
    proof: WitnessProof
    participant_bloom: Bloom
    broadcast_bloom: Bloom
    broadcast_merkle: bytes


@dataclass(frozen=True)
class WitnessMetadata:
    """What a witness reports beside its filters. The program drops it; observers read it from history."""

    step: int
    tokens_per_sec: float
    bandwidth_per_sec: float
    loss: float
    efficiency: float
    evals: tuple[tuple[str, float], ...] = ()
    prompt_results: tuple[int, ...] = ()
    prompt_index: int = 0


@dataclass(frozen=True)
class Round:
    witnesses: tuple[Witness, ...]
    data_index: int
    random_seed: int
    height: int
    clients_len: int
    tie_breaker_tasks: int


@dataclass(frozen=True)
class EpochState:
    rounds: tuple[Round, ...]
    clients: tuple[EpochClient, ...]
    exited_clients: tuple[EpochClient, ...]
    rounds_head: int
    start_step: int
    last_step: int  # the step after the epoch's last, once its time is up; until then 0
    start_timestamp: int
    first_round: bool
    cold_start_epoch: bool

    @property
    def current_round(self) -> Round:
        return self.rounds[self.rounds_head]

    def round_at(self, height: int) -> Round | None:
        """The round of this epoch at `height`, while the ring of four still holds it."""
        if not 0 <= self.current_round.height - height < STORED_ROUNDS or height < 0:
            return None
        return self.rounds[(self.rounds_head - self.current_round.height + height) % STORED_ROUNDS]

    def index_of(self, signer: bytes) -> int | None:
        return next((i for i, client in enumerate(self.clients) if client.id.signer == signer), None)


@dataclass(frozen=True)
class CoordinatorConfig:
    warmup_time: int
    cooldown_time: int
    max_round_train_time: int
    round_witness_time: int
    global_batch_size_warmup_tokens: int
    epoch_time: int
    total_steps: int
    init_min_clients: int
    min_clients: int
    witness_nodes: int
    global_batch_size_start: int
    global_batch_size_end: int
    verification_percent: int
    waiting_for_members_extra_time: int


@dataclass(frozen=True)
class CoordinatorProgress:
    epoch: int
    step: int
    epoch_start_data_index: int


@dataclass(frozen=True)
class Coordinator:
    run_id: str
    run_state: RunState
    model: Model
    config: CoordinatorConfig
    progress: CoordinatorProgress
    epoch_state: EpochState
    run_state_start_unix_timestamp: int
    pending_pause: bool

    @property
    def llm(self) -> LLM:
        return self.model.LLM


@dataclass(frozen=True)
class RunMetadata:
    name: str
    description: str
    num_parameters: int
    vocab_size: int


@dataclass(frozen=True)
class EpochRates:
    earning_rate_total_shared: int
    slashing_rate_per_client: int


@dataclass(frozen=True)
class ClientsState:
    """The roster: everyone who has ever joined."""

    clients: tuple[RosterClient, ...]
    next_active: int
    current_epoch_rates: EpochRates
    future_epoch_rates: EpochRates

    @property
    def pending(self) -> tuple[RosterClient, ...]:
        """Those whose join counts for the next epoch."""
        return tuple(client for client in self.clients if client.active == self.next_active)

    def find(self, signer: bytes) -> RosterClient | None:
        return next((client for client in self.clients if client.id.signer == signer), None)


@dataclass(frozen=True)
class InstanceState:
    """All that changes in a run. The name is Psyche's."""

    metadata: RunMetadata
    coordinator: Coordinator
    clients_state: ClientsState
    is_warmup_first_tick: bool
    is_training_first_tick: bool
    client_version: str


@dataclass(frozen=True)
class CoordinatorAccount:
    version: int
    state: InstanceState
    nonce: int
