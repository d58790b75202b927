"""The specifications of common GPUs."""

import math
import re
from dataclasses import dataclass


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
