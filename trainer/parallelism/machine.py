"""The hardware that a plan is for."""

import re
from collections import Counter
from dataclasses import dataclass

from trainer.errors import TrainerError
from trainer.parallelism.gpu_specs import CARDS, GpuSpec, named_gpu

MIB, GIB = 1 << 20, 1 << 30
MAX_DEVICES = 64  # in one machine
MAX_MACHINES = 512
BFLOAT16_CAPABILITY = (8, 0)  # Ampere


@dataclass(frozen=True)
class Device:
    id: str  # torch's name: "cpu", "mps", "cuda:1"
    name: str
    free_memory: int  # bytes
    flops: float  # a second, at best, in the type that it computes in
    bandwidth: float  # bytes a second, to its own memory
    host_link: float  # bytes a second, one way
    nvlink: float = 0  # bytes a second, one way
    nvlink_peers: frozenset[str] = frozenset()  # ids
    capability: tuple[int, int] | None = None  # CUDA's
    speed_known: bool = False  # whether `flops` is the maker's figure, and not a guess

    @property
    def has_bfloat16(self) -> bool:
        return (self.capability or (0, 0)) >= BFLOAT16_CAPABILITY


@dataclass(frozen=True)
class Machine:
    """This host, or each of `machines` like hosts under torchrun."""

    devices: tuple[Device, ...]
    host_memory: int | None = None  # bytes available; None to assume that there are enough
    cpu_threads: int = 16
    machines: int = 1
    notes: tuple[str, ...] = ()  # each device that was left out, and why

    def __post_init__(self) -> None:
        _check_count(len(self.devices))
        if not 1 <= self.machines <= MAX_MACHINES:
            raise TrainerError(f"a client has 1 to {MAX_MACHINES} machines, not {self.machines}")

    @classmethod
    def from_text(cls, text: str, *, host_memory: int | None = None, machines: int = 1) -> "Machine":
        """An idle machine with the cards named, as in "8xH100", "4090,3090" or "2xA100-40GB"."""
        cards = [card for part in re.split(r"[,+]", text) if part.strip() for card in _parse_cards(part)]
        _check_count(len(cards))
        ids = [f"cuda:{index}" for index in range(len(cards))]
        devices = tuple(
            Device(
                id=own,
                name=card.name,
                free_memory=int(card.memory_gib * GIB),
                flops=card.teraflops * 1e12,
                bandwidth=card.memory_gb_per_s * 1e9,
                host_link=pcie_speed(card.pcie_generation, 16),
                nvlink=card.nvlink_gb_per_s * 1e9,
                nvlink_peers=frozenset(
                    other
                    for other, peer in zip(ids, cards, strict=True)
                    if card.nvlink_gb_per_s and peer == card and other != own
                ),
                capability=card.capability,
                speed_known=True,
            )
            for own, card in zip(ids, cards, strict=True)
        )
        return cls(devices, host_memory, machines=machines)

    def __str__(self) -> str:
        counts = Counter(device.name for device in self.devices)
        cards = " + ".join(name if count == 1 else f"{count} x {name}" for name, count in counts.items())
        return cards if self.machines == 1 else f"{self.machines} machines of {cards}"


def pcie_speed(generation: int, lanes: int) -> float:
    """Bytes a second, one way: a third-generation lane carries about 1 GB, and each later one doubles it."""
    return 0.985e9 * lanes * 2.0 ** (generation - 3)


def _parse_cards(text: str) -> list[GpuSpec]:
    count, name = 1, text.strip()
    if counted := re.fullmatch(r"(\d{1,6})\s*[xX*\N{MULTIPLICATION SIGN}]\s*(.+)", name):
        count, name = int(counted[1]), counted[2]
    card = named_gpu(name)
    if card is None:
        known = ", ".join(card.name for card in CARDS)
        raise TrainerError(f"unknown card {name!r}: write it as in 8xH100 or 4090,3090, from {known}")
    _check_count(count)
    return [card] * count


def _check_count(devices: int) -> None:
    if not 1 <= devices <= MAX_DEVICES:
        raise TrainerError(f"a machine has 1 to {MAX_DEVICES} devices, not {devices}")
