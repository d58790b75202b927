"""The flags for the devices, disk space, files and hosts that a run may use."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import platformdirs

from chain_client.cli.common.options import AllowPath, OptionGroup, option, panel

if TYPE_CHECKING:
    from chain_client.node.access import AccessPolicy
    from trainer.parallelism import Pins

_device, _checkpoint = panel("Devices and parallelism"), panel("Checkpoints")


def _pin(help: str, variable: str | None) -> Any:
    return _device(f"{help} Default: automatic.", variable, min=1)


@dataclass(frozen=True)
class ParallelismOptions(OptionGroup):
    data_parallelism: Annotated[int | None, _pin("Data parallel size.", "DATA_PARALLELISM")] = None
    tensor_parallelism: Annotated[int | None, _pin("Tensor parallel size.", "TENSOR_PARALLELISM")] = None
    micro_batch_size: Annotated[int | None, _pin("Samples per forward pass.", "MICRO_BATCH_SIZE")] = None
    shards: Annotated[int | None, _pin("FSDP size: workers that share one copy of the weights.", None)] = None
    parallelism_data: Annotated[
        Path | None, _device("A parallelism_data.json to follow, if its entry fits.", readable=False)
    ] = None

    def pins(self) -> "Pins":
        from trainer.parallelism import Pins

        return Pins(self.data_parallelism, self.tensor_parallelism, self.micro_batch_size, self.shards)


@dataclass(frozen=True)
class DeviceOptions(ParallelismOptions):
    device: Annotated[str, _device("auto, cpu, mps, cuda, cuda:N or cuda:X,Y,Z.")] = "auto"
    parallelism_auto: Annotated[
        bool, _device("Always on. Accepted for compatibility.", "PARALLELISM_AUTO", "--parallelism-auto")
    ] = True


@dataclass(frozen=True)
class CheckpointOptions(OptionGroup):
    checkpoint_dir: Annotated[
        Path | None, _checkpoint("Where to save checkpoints. Default: a per-user folder.", "CHECKPOINT_DIR")
    ] = None
    keep_steps: Annotated[int, _checkpoint("Checkpoints to keep. 0 keeps one.", "KEEP_STEPS", min=0)] = 3
    delete_old_steps: Annotated[bool, _checkpoint("Delete older checkpoints.", "DELETE_OLD_STEPS")] = True
    allow_restart: Annotated[
        bool, _checkpoint("Use an older checkpoint if no peer has the latest.", None, "--allow-restart")
    ] = False
    linger: Annotated[float, _checkpoint("Seconds to serve the final checkpoint to peers.", min=0)] = 30.0

    @property
    def checkpoint_folder(self) -> Path:
        return self.checkpoint_dir or platformdirs.user_data_path("chain-client") / "checkpoints"


@dataclass(frozen=True)
class AccessOptions(OptionGroup):
    allow_path: AllowPath = None
    allow_host: Annotated[
        list[str] | None, option("Let a public run use this private data host. Repeatable.", metavar="HOST")
    ] = None

    def policy(self) -> "AccessPolicy":
        from chain_client.node.access import AccessPolicy

        return AccessPolicy(False, tuple(self.allow_path or ()), tuple(self.allow_host or ()))
