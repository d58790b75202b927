"""A set of devices that work in step, as the least of each of their abilities."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainer.parallelism.constants import Constants
from trainer.parallelism.machine import BFLOAT16_CAPABILITY, Device


@dataclass(frozen=True)
class Hardware:
    """What each worker can count on. Workers wait for each other, so the weakest device sets the pace."""

    kind: str  # "cpu", "mps" or "cuda"
    free_memory: int
    flops: float
    bandwidth: float
    host_link: float
    peer_link: float
    capability: tuple[int, int]  # (0, 0) without CUDA
    speed_known: bool

    @classmethod
    def of(cls, devices: Sequence[Device]) -> "Hardware":
        """From each worker's device. Workers on the CPU all name the same one, and share it."""
        ids = {device.id for device in devices}
        sharing = len(devices) // len(ids)
        host_link = min(device.host_link for device in devices)
        nvlink = all(ids - {device.id} <= device.nvlink_peers for device in devices)
        # Without NVLink a transfer usually crosses PCIe twice, through host memory.
        peer_link = max(host_link / 2, min(device.nvlink for device in devices) if nvlink else 0)
        return cls(
            kind=devices[0].id.partition(":")[0],
            free_memory=min(device.free_memory for device in devices) // sharing,
            flops=min(device.flops for device in devices) / sharing,
            bandwidth=min(device.bandwidth for device in devices) / sharing,
            host_link=host_link,
            peer_link=peer_link,
            capability=min(device.capability or (0, 0) for device in devices),
            speed_known=all(device.speed_known for device in devices),
        )

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= BFLOAT16_CAPABILITY

    def usable_memory(self, constants: Constants) -> int:
        return int(self.free_memory * constants.usable_share)
