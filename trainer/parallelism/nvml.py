"""What NVIDIA's driver says about each card. Reading it creates no CUDA context."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import pynvml

from trainer.parallelism.machine import pcie_speed

T = TypeVar("T")

NVLINK_LANE = 25e9  # bytes a second, one way; Blackwell's are faster, which the catalogue knows


@dataclass(frozen=True)
class Reading:
    index: int  # nvidia-smi's number, which need not be CUDA's
    uuid: str
    name: str
    free_memory: int
    busy_percent: int
    pcie: float  # bytes a second
    nvlink: float
    nvlink_peers: frozenset[str]  # UUIDs


def read_cards() -> tuple[list[Reading], list[str]]:
    """The cards, and a line for each that does not answer. Nothing where there is no driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return [], [] if absent else [f"NVIDIA's driver does not answer ({error}): check nvidia-smi"]
    try:
        handles, readings, faults = {}, [], {}
        for index in range(_ask(0, pynvml.nvmlDeviceGetCount)):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                handles[index] = (pynvml.nvmlDeviceGetUUID(handle), handle)
            except pynvml.NVMLError as error:
                faults[index] = str(error)
        for index, (uuid, handle) in handles.items():
            try:
                readings.append(_read(index, uuid, handle, dict(handles.values())))
            except pynvml.NVMLError as error:
                faults[index] = str(error)
        return readings, [f"The driver cannot read GPU {index}: {fault}" for index, fault in faults.items()]
    finally:
        pynvml.nvmlShutdown()


def _read(index: int, uuid: str, handle: Any, cards: dict[str, Any]) -> Reading:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    load = _ask(None, pynvml.nvmlDeviceGetUtilizationRates, handle)
    links = range(pynvml.NVML_NVLINK_MAX_LINKS)
    lanes = sum(bool(_ask(0, pynvml.nvmlDeviceGetNvLinkState, handle, link)) for link in links)
    peers = frozenset(
        other
        for other, peer in cards.items()
        if other != uuid
        and _ask(None, pynvml.nvmlDeviceGetP2PStatus, handle, peer, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        == pynvml.NVML_P2P_STATUS_OK
    )
    # An idle card lowers its link's generation but keeps its width, which a riser or the slot may narrow.
    generation = _ask(3, pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle)
    width = _ask(16, pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle)
    return Reading(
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
    """Cards, drivers and hypervisors each leave out different queries."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return default
