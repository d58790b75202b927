"""What an epoch can ask of a client. A duty is to be worked on for as long as it is due, and no longer."""

from dataclasses import dataclass

from chain_client.protocol.announcements import Announcement, Kind
from chain_client.protocol.assignment import BatchId
from chain_client.protocol.state import NodeIdentity


@dataclass(frozen=True)
class Announce:
    height: int
    kind: Kind


@dataclass(frozen=True)
class Train:
    height: int
    step: int
    batch: BatchId
    rate: float
    lookahead_rate: float
    follows_last_result: bool  # whether to subtract the previous result from the momentum


@dataclass(frozen=True)
class Fetch:
    """Download and check a result, from its author or from anyone who has it."""

    announcement: Announcement


@dataclass(frozen=True)
class QueryMissingResults:
    """The witnesses vouch for a result of this round that we lack: ask the others what they hold."""

    height: int


@dataclass(frozen=True)
class Apply:
    height: int  # of the round that made the results
    step: int  # two later than theirs
    rate: float
    results: tuple[Announcement, ...]
    untrained: tuple[BatchId, ...]


@dataclass(frozen=True)
class SendWarmupWitness: ...


@dataclass(frozen=True)
class SendWitness:
    height: int


@dataclass(frozen=True)
class SendHealthCheck:
    height: int
    client: NodeIdentity
    index: int
    position: int


Duty = (
    Announce | Train | Fetch | QueryMissingResults | Apply | SendWarmupWitness | SendWitness | SendHealthCheck
)
