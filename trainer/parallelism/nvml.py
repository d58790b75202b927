"""What NVIDIA's driver says about each GPU. Asking creates no CUDA context."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import pynvml

from trainer.parallelism.machine import pcie_speed

T = TypeVar("T")

NVLINK_LANE = 25e9  # bytes a second, one way; Blackwell's are faster, as `machine.GPUS` records


@dataclass(frozen=True)
class GpuStatus:
    index: int  # nvidia-smi's number, which need not be CUDA's
    uuid: str
    name: str
    free_memory: int
    busy_percent: int
    pcie: float  # bytes a second
    nvlink: float
    nvlink_peers: frozenset[str]  # UUIDs


def read_gpus() -> tuple[list[GpuStatus], list[str]]:
    """The GPUs, and a note for each that does not answer. Both are empty if there is no driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return [], [] if absent else [f"NVIDIA's driver does not answer ({error}): check nvidia-smi"]
    try:
        indices = range(_ask(0, pynvml.nvmlDeviceGetCount))
        handles = filter(None, (_ask(None, pynvml.nvmlDeviceGetHandleByIndex, index) for index in indices))
        by_uuid = {uuid: handle for handle in handles if (uuid := _ask("", pynvml.nvmlDeviceGetUUID, handle))}
        statuses, notes = [], []
        for index in indices:
            try:
                statuses.append(_read(index, by_uuid))
            except pynvml.NVMLError as error:
                notes.append(f"The driver cannot read GPU {index}: {error}")
        return statuses, notes
    finally:
        pynvml.nvmlShutdown()


def _read(index: int, handles: dict[str, Any]) -> GpuStatus:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    uuid, memory = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetMemoryInfo(handle)
    load = _ask(None, pynvml.nvmlDeviceGetUtilizationRates, handle)
    links = range(pynvml.NVML_NVLINK_MAX_LINKS)
    lanes = sum(bool(_ask(0, pynvml.nvmlDeviceGetNvLinkState, handle, link)) for link in links)
    peers = frozenset(
        other
        for other, peer in handles.items()
        if other != uuid
        and _ask(None, pynvml.nvmlDeviceGetP2PStatus, handle, peer, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        == pynvml.NVML_P2P_STATUS_OK
    )
    # An idle GPU lowers its link's generation but keeps its width, which a riser or the slot may narrow.
    generation = _ask(3, pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle)
    width = _ask(16, pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle)
    return GpuStatus(
        index=index,
        uuid=uuid,
        name=pynvml.nvmlDeviceGetName(handle),
        free_memory=memory.free,
        busy_percent=load.gpu if load else 0,
        pcie=pcie_speed(generation or 3, width or 16),
        nvlink=lanes * NVLINK_LANE,
        nvlink_peers=peers if lanes else frozenset(),
    )


def _ask(default: T, query: Callable[..., T], *arguments: Any) -> T:
    """GPUs, drivers and hypervisors each leave different queries unsupported."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return default
