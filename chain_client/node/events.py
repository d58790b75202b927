"""What the node reports. It never prints: whoever runs it chooses what to do with these."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Started:
    run_id: str
    cluster: str
    wallet: str
    balance: str
    checkpoint_dir: str


@dataclass(frozen=True)
class Described:
    """The run's metadata, as the chain holds it."""

    name: str
    description: str
    checkpoint: str


@dataclass(frozen=True)
class Listening:
    peer_id: str
    addresses: tuple[str, ...]


@dataclass(frozen=True)
class Planned:
    summary: str
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Loaded:
    source: str
    weights_hash: str


@dataclass(frozen=True)
class Probed:
    samples: int
    seconds: float
    peak_bytes: int
    micro_batch: int


@dataclass(frozen=True)
class Joined:
    signature: str


@dataclass(frozen=True)
class PhaseChanged:
    run_state: str
    epoch: int
    step: int
    clients: int
    pending: int
    needed: int
    total_steps: int
    role: str  # outside, joined (the next epoch), member (between rounds), trainer, or witness (and trainer)
    total_tokens: int  # that earlier steps were given
    batch_tokens: int  # of this step, over all clients
    seconds_left: float | None = field(compare=False)  # real ones, at most; None if time does not end it
    seconds_in_all: float | None = field(compare=False)


@dataclass(frozen=True)
class Trained:
    step: int
    first_sample: int
    last_sample: int
    loss: float
    tokens: int
    seconds: float
    compute_seconds: float
    micro_batch: int
    payload_bytes: int
    learning_rate: float


@dataclass(frozen=True)
class Received:
    """A peer's result is here and has passed every check."""

    step: int
    wallet: str
    tokens: int
    payload_bytes: int
    seconds: float


@dataclass(frozen=True)
class Transferring:
    """Progress, at most about once a second. The last one of a transfer that succeeds has done == total."""

    what: str  # "weights from peers", "model download" or "upload"
    done_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class PeersChanged:
    connected: tuple[str, ...]  # wallets


@dataclass(frozen=True)
class Applied:
    step: int
    results: int
    untrained: tuple[tuple[int, int], ...]
    seconds: float


@dataclass(frozen=True)
class Refused:
    step: int
    wallet: str
    reason: str


@dataclass(frozen=True)
class Audited:
    step: int
    wallet: str
    score: float
    own_score: float


@dataclass(frozen=True)
class Judged:
    """The scores are means over the audited rounds."""

    step: int
    wallet: str
    verdict: str
    rounds: int
    score: float
    own_score: float


@dataclass(frozen=True)
class Witnessed:
    step: int


@dataclass(frozen=True)
class Earned:
    """This wallet's points in the run, over its whole life. The chain adds to them at an epoch's end."""

    points: int
    slashed: int


@dataclass(frozen=True)
class BalanceRead:
    lamports: int
    spent: int  # the sum of the balance's falls since the start: our fees, if nothing else uses the wallet


@dataclass(frozen=True)
class Evaluated:
    """A running average over `documents` of the task's `total_documents`."""

    task: str
    metric: str
    score: float
    documents: int
    total_documents: int


@dataclass(frozen=True)
class Generated:
    prompt: str
    text: str


@dataclass(frozen=True)
class Dropped:
    step: int
    wallet: str
    is_us: bool


@dataclass(frozen=True)
class Saved:
    step: int
    folder: str
    weights_hash: str


@dataclass(frozen=True)
class Uploaded:
    step: int
    location: str
    signature: str | None  # of the transaction that told the chain, if one did


@dataclass(frozen=True)
class Finished:
    step: int
    folder: str
    weights_hash: str


@dataclass(frozen=True)
class HealthChanged:
    healthy: bool
    reason: str


@dataclass(frozen=True)
class Notice:
    message: str


@dataclass(frozen=True)
class Trouble:
    """A warning: something is wrong, and the node continues."""

    message: str


Event = (
    Started
    | Described
    | Listening
    | Planned
    | Loaded
    | Probed
    | Joined
    | PhaseChanged
    | Trained
    | Received
    | Transferring
    | PeersChanged
    | Applied
    | Refused
    | Audited
    | Judged
    | Witnessed
    | Earned
    | BalanceRead
    | Evaluated
    | Generated
    | Dropped
    | Saved
    | Uploaded
    | Finished
    | HealthChanged
    | Notice
    | Trouble
)
Report = Callable[[Event], None]
