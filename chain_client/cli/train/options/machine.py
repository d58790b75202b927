"""The flags that say what of this machine a run may use: its devices, its disk, its files and hosts."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import platformdirs
import typer

from chain_client.cli.common.options import OptionGroup, panel
from chain_client.cli.common.output import warn

if TYPE_CHECKING:
    from chain_client.node.access import AccessPolicy
    from trainer.parallelism import Pins


_device, _checkpoint = panel("Devices"), panel("Checkpoints")


def _pin(help: str, variable: str | None) -> Any:
    return _device(f"{help} Planned if not given.", variable, min=1)


@dataclass(frozen=True)
class DeviceOptions(OptionGroup):
    device: Annotated[str, _device("auto, cpu, mps, cuda, cuda:N or cuda:X,Y,Z.")] = "auto"
    parallelism_auto: Annotated[
        bool,
        _device("Plan whatever is not pinned. Always on.", "PARALLELISM_AUTO", "--parallelism-auto"),
    ] = True
    data_parallelism: Annotated[int | None, _pin("Workers that share the batch.", "DATA_PARALLELISM")] = None
    tensor_parallelism: Annotated[
        int | None, _pin("Workers that share each layer.", "TENSOR_PARALLELISM")
    ] = None
    micro_batch_size: Annotated[int | None, _pin("Samples in one forward pass.", "MICRO_BATCH_SIZE")] = None
    shards: Annotated[int | None, _pin("Data-parallel workers that split the weights.", None)] = None
    parallelism_data: Annotated[
        Path | None, _device("A parallelism_data.json, honoured where its entry fits.")
    ] = None

    def pins(self) -> "Pins":
        from trainer.parallelism import Pins

        if not self.parallelism_auto:
            warn("PARALLELISM_AUTO=false has no effect: what is not pinned by its own flag is planned")
        return Pins(self.data_parallelism, self.tensor_parallelism, self.micro_batch_size, self.shards)


@dataclass(frozen=True)
class CheckpointOptions(OptionGroup):
    checkpoint_dir: Annotated[
        Path | None,
        _checkpoint("Where to save. A per-user folder if not given.", "CHECKPOINT_DIR"),
    ] = None
    keep_steps: Annotated[
        int, _checkpoint("How many to keep. The newest always stays.", "KEEP_STEPS", min=0)
    ] = 3
    delete_old_steps: Annotated[bool, _checkpoint("Remove the others.", "DELETE_OLD_STEPS")] = True
    allow_restart: Annotated[
        bool,
        _checkpoint("If nobody has the latest weights, go on from older ones.", None, "--allow-restart"),
    ] = False
    linger: Annotated[
        float, _checkpoint("Seconds to serve the final weights to clients that lack them.", min=0)
    ] = 30.0

    @property
    def checkpoint_folder(self) -> Path:
        return self.checkpoint_dir or platformdirs.user_data_path("chain-client") / "checkpoints"


@dataclass(frozen=True)
class TrustOptions(OptionGroup):
    allow_path: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="DIR", help="Let a public run read its model or data in this folder. Repeatable."
        ),
    ] = None
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST", help="Let a public run read its data from this private host. Repeatable."
        ),
    ] = None

    def policy(self) -> "AccessPolicy":
        from chain_client.node.access import AccessPolicy

        return AccessPolicy(False, tuple(self.allow_path or ()), tuple(self.allow_host or ()))
