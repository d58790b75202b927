"""What the node reports. It never prints: whoever runs it chooses what to do with these."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Started:
    run_id: str
    cluster: str
    wallet: str
    balance: str
    checkpoint_dir: str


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
    """Something is wrong, and the node goes on."""

    message: str


Event = (
    Started
    | Listening
    | Planned
    | Loaded
    | Probed
    | Joined
    | PhaseChanged
    | Trained
    | Applied
    | Refused
    | Audited
    | Judged
    | Witnessed
    | Dropped
    | Saved
    | Finished
    | HealthChanged
    | Notice
    | Trouble
)
Report = Callable[[Event], None]
