"""What the operator chose."""

from dataclasses import dataclass, field
from pathlib import Path

from solders.pubkey import Pubkey

from chain_client.node.trust import Trust
from chain_client.swarm.peers import Network
from trainer.parallelism import Pins


@dataclass(frozen=True)
class Settings:
    checkpoint_dir: Path
    network: Network
    trust: Trust
    authorizer: Pubkey | None = None
    device: str = "auto"
    pins: Pins = field(default_factory=Pins)
    parallelism_table: Path | None = None
    keep_steps: int | None = 3  # None keeps every checkpoint
    concurrent_pieces: int = 8
    allow_restart: bool = False
    linger: float = 30.0
    audit_percent: int = 0
