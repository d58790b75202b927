"""The devices that this build of torch can use, asked in a child process.

CUDA numbers cards fastest first and the driver by bus, and CUDA_VISIBLE_DEVICES takes indices, UUIDs
and MIG slices. So CUDA itself says which cards are visible and in what order, as it will to the workers.
"""

import json
import re
import subprocess
import sys
import warnings
from dataclasses import asdict, dataclass, field

TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class CudaCard:
    uuid: str
    name: str
    total_memory: int
    major: int
    minor: int
    multiprocessors: int
    has_kernels: bool


@dataclass(frozen=True)
class TorchDevices:
    cuda: list[CudaCard] = field(default_factory=list)  # in CUDA's order
    no_cuda: str = ""  # why there is none
    mps_memory: int = 0


def ask_torch() -> TorchDevices:
    # -P keeps the working directory, and this file's, off the child's import path.
    command = [sys.executable, "-P", __file__]
    try:
        child = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return TorchDevices(no_cuda=f"torch did not list its devices within {TIMEOUT_SECONDS} s")
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        return TorchDevices(no_cuda=f"torch failed to list its devices ({cause})")
    answer = json.loads(child.stdout.splitlines()[-1])
    return TorchDevices(**{**answer, "cuda": [CudaCard(**card) for card in answer["cuda"]]})


def has_kernels(architectures: list[str], major: int, minor: int) -> bool:
    """Machine code (sm_) runs on later cards of its major version, and PTX (compute_) on any later card.

    The suffix "a" ties either to one version, and "f" to one major version.
    """
    targets = re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(architectures))
    for kind, built_major, built_minor, suffix in targets:
        oldest = int(built_major), int(built_minor)
        newest = oldest if suffix == "a" else (oldest[0], 9) if kind == "sm" or suffix else (major, minor)
        if oldest <= (major, minor) <= newest:
            return True
    return not targets  # a build that names none cannot be judged


def _look() -> TorchDevices:
    import torch

    if torch.backends.mps.is_available():
        return TorchDevices(no_cuda="this is a Mac", mps_memory=torch.mps.recommended_max_memory())
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return TorchDevices(no_cuda=f"torch {torch.__version__} was built without CUDA: install a CUDA build")
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            cause = str(complaints[0].message).split(". ")[0] if complaints else "CUDA sees no card"
            return TorchDevices(no_cuda=cause)
    torch.cuda.init()  # type: ignore[no-untyped-call]  # until now torch counts cards without asking CUDA
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return TorchDevices(
        [
            CudaCard(
                f"GPU-{card.uuid}",
                card.name,
                card.total_memory,
                card.major,
                card.minor,
                card.multi_processor_count,
                has_kernels=has_kernels(torch.cuda.get_arch_list(), card.major, card.minor),
            )
            for card in cards
        ]
    )


if __name__ == "__main__":
    print(json.dumps(asdict(_look())))
