"""All the settings of a client. `train` and `doctor` take the same flags."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from chain_client.cli.common.env_file import EnvFile
from chain_client.cli.common.options import Authorizer, panel
from chain_client.cli.common.output import warn
from chain_client.cli.common.peers import PeerOptions
from chain_client.cli.train.options.evals import EvalOptions
from chain_client.cli.train.options.machine import AccessOptions, CheckpointOptions, DeviceOptions
from chain_client.cli.train.options.uploads import UploadOptions

if TYPE_CHECKING:
    from chain_client.node.settings import Settings


@dataclass(frozen=True)
class ClientOptions(EvalOptions, PeerOptions, UploadOptions, CheckpointOptions, DeviceOptions, AccessOptions):
    env_file: EnvFile = None
    authorizer: Authorizer = None
    audit_percent: Annotated[
        int, panel("Peers")("Percentage of rounds in which to audit a peer, time permitting.", min=0, max=100)
    ] = 0

    def settings(self, loopback_rpc: bool) -> "Settings":
        """The chain counts as public until `Settings.on` has verified that it is a local network."""
        from chain_client.node.settings import Settings

        if not self.parallelism_auto:
            warn("PARALLELISM_AUTO=false has no effect: whatever no flag sets is chosen automatically")
        return Settings(
            checkpoint_dir=self.checkpoint_folder,
            network=self.network(loopback_rpc, self.bind_p2p_port, self.bind_p2p_interface),
            policy=self.policy(),
            authorizer=self.authorizer,
            device=self.device,
            pins=self.pins(),
            parallelism_table=self.parallelism_data,
            keep_steps=self.keep_steps if self.delete_old_steps else None,
            concurrent_pieces=self.max_concurrent_parameter_requests,
            hub_downloads=self.hub_max_concurrent_downloads,
            allow_restart=self.allow_restart,
            linger=self.linger,
            audit_percent=self.audit_percent,
            upload=self.target(),
            eval_config=self.eval_config(),
        )
