"""The hardware that a plan is for, and the specifications of common GPUs."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from trainer.errors import TrainerError

MIB, GIB = 1 << 20, 1 << 30
MAX_DEVICES = 64  # in one machine
MAX_MACHINES = 512
BFLOAT16_CAPABILITY = (8, 0)  # Ampere


@dataclass(frozen=True)
class GpuSpec:
    name: str
    memory_gib: float  # as CUDA sees it, a little under the advertised size
    capability: tuple[int, int]
    teraflops: float  # dense bfloat16 with float32 accumulation; float32 before Ampere, which has no bfloat16
    memory_gb_per_s: float
    nvlink_gb_per_s: float = 0  # one way, in the servers that the GPU is usually found in
    pcie_generation: int = 4


# A name without a variant means the first that matches.
GPUS = (
    GpuSpec("B200", 178.3, (10, 0), 2250, 8000, 900, 5),
    GpuSpec("H200", 139.8, (9, 0), 989, 4800, 450, 5),
    GpuSpec("GH200", 95.0, (9, 0), 989, 4000, 0, 5),
    GpuSpec("H100", 79.2, (9, 0), 989, 3350, 450, 5),
    GpuSpec("H100 PCIe", 79.2, (9, 0), 756, 2000, 0, 5),
    GpuSpec("H100 NVL", 93.1, (9, 0), 835, 3900, 0, 5),
    GpuSpec("A100", 79.2, (8, 0), 312, 2039, 300),
    GpuSpec("A100 40GB", 39.4, (8, 0), 312, 1555, 300),
    GpuSpec("A100 PCIe", 79.2, (8, 0), 312, 1935),
    GpuSpec("A40", 44.4, (8, 6), 150, 696),
    GpuSpec("A10", 22.0, (8, 6), 125, 600),
    GpuSpec("A10G", 22.0, (8, 6), 70, 600),
    GpuSpec("L40S", 44.4, (8, 9), 362, 864),
    GpuSpec("L40", 44.4, (8, 9), 181, 864),
    GpuSpec("L4", 22.0, (8, 9), 121, 300),
    GpuSpec("RTX 6000 Ada", 47.4, (8, 9), 364, 960),
    GpuSpec("RTX PRO 6000", 95.0, (12, 0), 503, 1792, 0, 5),
    GpuSpec("RTX A6000", 47.4, (8, 6), 155, 768),
    GpuSpec("RTX A5000", 23.6, (8, 6), 111, 768),
    GpuSpec("RTX A4000", 15.6, (8, 6), 77, 448),
    GpuSpec("RTX 5090", 31.4, (12, 0), 210, 1792, 0, 5),
    GpuSpec("RTX 5080", 15.5, (12, 0), 113, 960, 0, 5),
    GpuSpec("RTX 4090", 23.6, (8, 9), 165, 1008),
    GpuSpec("RTX 4080", 15.6, (8, 9), 97, 717),
    GpuSpec("RTX 4070", 11.6, (8, 9), 58, 504),
    GpuSpec("RTX 3090", 23.6, (8, 6), 71, 936),
    GpuSpec("RTX 3080", 9.7, (8, 6), 60, 760),
    GpuSpec("RTX 3060", 11.6, (8, 6), 25, 360),
    GpuSpec("V100", 15.8, (7, 0), 15.7, 900, 150, 3),
    GpuSpec("V100 32GB", 31.7, (7, 0), 15.7, 900, 150, 3),
    GpuSpec("T4", 14.6, (7, 5), 8.1, 320, 0, 3),
)
_IGNORED_WORDS = {"NVIDIA", "GEFORCE", "TESLA", "GENERATION", "SXM", "SXM2", "SXM4", "SXM5", "HBM3", "HBM3E"}


@dataclass(frozen=True)
class Device:
    id: str  # torch's name: "cpu", "mps", "cuda:1"
    name: str
    free_memory: int  # bytes
    flops: float  # peak, in the dtype that it computes in
    bandwidth: float  # bytes a second, to its own memory
    host_link: float  # bytes a second, one way
    nvlink: float = 0  # bytes a second, one way
    nvlink_peers: frozenset[str] = frozenset()  # ids
    capability: tuple[int, int] | None = None  # CUDA compute capability
    speed_known: bool = False  # whether `flops` is from the GPU's specification, and not a guess

    @property
    def kind(self) -> str:
        return self.id.partition(":")[0]

    @property
    def has_bfloat16(self) -> bool:
        return (self.capability or (0, 0)) >= BFLOAT16_CAPABILITY


@dataclass(frozen=True)
class Machine:
    """This host, or each of `machines` identical hosts under torchrun."""

    devices: tuple[Device, ...]
    host_memory: int | None = None  # bytes available; None to assume that there is enough
    cpu_threads: int = 16
    machines: int = 1
    notes: tuple[str, ...] = ()  # each device that is not used, and why

    def __post_init__(self) -> None:
        _check_count(len(self.devices))
        if not 1 <= self.machines <= MAX_MACHINES:
            raise TrainerError(f"a client has 1 to {MAX_MACHINES} machines, not {self.machines}")

    @classmethod
    def from_text(cls, text: str, *, host_memory: int | None = None, machines: int = 1) -> "Machine":
        """An idle machine with these GPUs, as in "8xH100", "4090,3090" or "2xA100-40GB"."""
        specs = [spec for part in re.split(r"[,+]", text) if part.strip() for spec in _parse_gpus(part)]
        _check_count(len(specs))
        return cls(
            tuple(_idle_gpu(index, specs) for index in range(len(specs))), host_memory, machines=machines
        )

    def __str__(self) -> str:
        counts = Counter(device.name for device in self.devices)
        gpus = " + ".join(name if count == 1 else f"{count} x {name}" for name, count in counts.items())
        return gpus if self.machines == 1 else f"{self.machines} machines of {gpus}"


def weakest(devices: Sequence[Device]) -> Device:
    """The least that each worker's device offers. Workers wait for each other, so this sets their speed."""
    ids = {device.id for device in devices}
    sharing = len(devices) // len(ids)  # workers on the CPU all name the same device
    all_linked = all(ids - {device.id} <= device.nvlink_peers for device in devices)
    return Device(
        id=devices[0].kind,
        name="",
        free_memory=min(device.free_memory for device in devices) // sharing,
        flops=min(device.flops for device in devices) / sharing,
        bandwidth=min(device.bandwidth for device in devices) / sharing,
        host_link=min(device.host_link for device in devices),
        nvlink=min(device.nvlink for device in devices) if all_linked else 0,
        capability=min(device.capability or (0, 0) for device in devices),
        speed_known=all(device.speed_known for device in devices),
    )


def pcie_speed(generation: int, lanes: int) -> float:
    """Bytes a second, one way: a third-generation lane carries about 1 GB, and each later one doubles it."""
    return 0.985e9 * lanes * 2.0 ** (generation - 3)


def find_gpu(name: str) -> GpuSpec | None:
    """The closest entry to a driver's name, such as "NVIDIA A100-SXM4-40GB"."""
    words = _words(name)
    if words & {"LAPTOP", "MIG", "QUADRO"}:  # these share a number with a much faster GPU
        return None
    matches = [spec for spec in GPUS if _words(spec.name) <= words]
    return max(matches, key=lambda spec: len(_words(spec.name)), default=None)


def named_gpu(name: str) -> GpuSpec | None:
    """The entry that a person means by "rtx4090" or "A100-80GB". Every word must agree with it."""
    spec = find_gpu(name)
    if spec is None:
        return None
    sizes = {f"{size}GB" for size in range(math.ceil(spec.memory_gib), math.ceil(spec.memory_gib * 1.08) + 1)}
    return spec if _words(name) <= _words(spec.name) | _IGNORED_WORDS | sizes else None


def _words(name: str) -> set[str]:
    return set(re.findall(r"[A-Z0-9]+", re.sub(r"(?<=\d) (?=GB)|RTX", "", name.upper())))


def _idle_gpu(index: int, specs: Sequence[GpuSpec]) -> Device:
    spec = specs[index]
    twins = (f"cuda:{other}" for other, peer in enumerate(specs) if peer == spec and other != index)
    return Device(
        id=f"cuda:{index}",
        name=spec.name,
        free_memory=int(spec.memory_gib * GIB),
        flops=spec.teraflops * 1e12,
        bandwidth=spec.memory_gb_per_s * 1e9,
        host_link=pcie_speed(spec.pcie_generation, 16),
        nvlink=spec.nvlink_gb_per_s * 1e9,
        nvlink_peers=frozenset(twins if spec.nvlink_gb_per_s else ()),
        capability=spec.capability,
        speed_known=True,
    )


def _parse_gpus(text: str) -> list[GpuSpec]:
    count, name = 1, text.strip()
    if counted := re.fullmatch(r"(\d{1,6})\s*[xX*\N{MULTIPLICATION SIGN}]\s*(.+)", name):
        count, name = int(counted[1]), counted[2]
    spec = named_gpu(name)
    if spec is None:
        known = ", ".join(spec.name for spec in GPUS)
        raise TrainerError(f"unknown GPU {name!r}: write it as in 8xH100 or 4090,3090, from {known}")
    _check_count(count)
    return [spec] * count


def _check_count(devices: int) -> None:
    if not 1 <= devices <= MAX_DEVICES:
        raise TrainerError(f"a machine has 1 to {MAX_DEVICES} devices, not {devices}")
