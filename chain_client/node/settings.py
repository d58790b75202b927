"""What the operator chose."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from solders.pubkey import Pubkey

from chain_client.chain.connection import Connection
from chain_client.node.targets import Target
from chain_client.node.trust import Trust
from chain_client.swarm.peers import Network
from trainer.parallelism import Pins

if TYPE_CHECKING:
    from chain_client.node.examiner import Exams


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
    hub_downloads: int = 3
    allow_restart: bool = False
    linger: float = 30.0
    audit_percent: int = 0
    upload: Target | None = None
    exams: "Exams | None" = None

    async def on(self, connection: Connection) -> "Settings":
        """For that cluster: the runs of a network on this machine are its own."""
        return replace(self, trust=replace(self.trust, local_chain=await connection.is_local_network()))
