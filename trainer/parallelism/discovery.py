"""Finding this machine's devices."""

import os
import platform
import re

from trainer.errors import TrainerError
from trainer.parallelism import host
from trainer.parallelism.gpu_specs import find_gpu
from trainer.parallelism.machine import GIB, Device, Machine, pcie_speed
from trainer.parallelism.nvml import Reading, read_cards
from trainer.parallelism.torch_devices import CudaCard, TorchDevices, ask_torch

# Guesses, good to a factor of a few. The probe corrects them.
CPU_FLOPS_PER_THREAD = 8e10
CPU_BANDWIDTH_PER_THREAD = 1e10
CPU_BANDWIDTH_LIMIT = 1e11
MPS_FLOPS, MPS_BANDWIDTH = 5e12, 2e11
FLOPS_PER_MULTIPROCESSOR = {True: 1e12, False: 2e11}  # by whether it has bfloat16
BANDWIDTH_PER_MULTIPROCESSOR = 8e9

MIN_FREE_MEMORY = GIB
BUSY_PERCENT = 50


def discover(device: str = "auto") -> Machine:
    """This machine as it is now. `device` is auto, cpu, mps, cuda, cuda:N or cuda:X,Y,Z, in any case."""
    kind, chosen = _parse(device)
    memory, threads = host.available_memory(), host.cpu_threads()
    devices, notes = ([], []) if kind == "cpu" else _accelerators(kind, chosen, memory)
    if not devices:
        bandwidth = min(threads * CPU_BANDWIDTH_PER_THREAD, CPU_BANDWIDTH_LIMIT)
        devices = [Device("cpu", "CPU", memory, threads * CPU_FLOPS_PER_THREAD, bandwidth, bandwidth / 4)]
    return Machine(tuple(devices), memory, threads, _torchrun_machines(), tuple(notes))


def _parse(device: str) -> tuple[str, list[int] | None]:
    text = "".join(device.lower().split())
    if text in ("auto", "cpu", "mps", "cuda"):
        return text, None
    if not re.fullmatch(r"cuda:[0-9]{1,4}(,[0-9]{1,4})*", text):
        raise TrainerError(f"unknown device {device!r}: use auto, cpu, mps, cuda, cuda:N or cuda:X,Y,Z")
    indices = [int(index) for index in text.removeprefix("cuda:").split(",")]
    if len(set(indices)) < len(indices):
        raise TrainerError(f"device {device!r} names a card twice: list each once")
    return "cuda", indices


def _accelerators(kind: str, chosen: list[int] | None, host_memory: int) -> tuple[list[Device], list[str]]:
    readings, notes = read_cards()
    # Importing torch takes seconds, which a machine that plainly has no accelerator is spared.
    if kind == "auto" and not readings and not notes and platform.system() != "Darwin":
        return [], []
    torch = ask_torch()
    if kind != "cuda" and torch.mps_memory:
        memory = min(torch.mps_memory, host_memory)
        return [Device("mps", "Apple GPU", memory, MPS_FLOPS, MPS_BANDWIDTH, MPS_BANDWIDTH)], []
    if kind == "mps":
        raise TrainerError("there is no MPS device here (it takes Apple silicon): use --device auto")
    devices, left_out = _cuda_devices(torch, readings, chosen)
    if kind == "cuda" and not devices:
        reasons = "; ".join(notes + left_out) or torch.no_cuda
        raise TrainerError(f"no CUDA device can be used ({reasons}): mend that, or use --device cpu")
    return devices, notes + left_out


def _cuda_devices(
    torch: TorchDevices, readings: list[Reading], chosen: list[int] | None
) -> tuple[list[Device], list[str]]:
    for index in chosen or ():
        if torch.cuda and index >= len(torch.cuda):
            present = ", ".join(f"cuda:{number} ({card.name})" for number, card in enumerate(torch.cuda))
            raise TrainerError(f"there is no cuda:{index}: choose from {present}")
    by_uuid = {reading.uuid: reading for reading in readings}
    ids = {card.uuid: f"cuda:{index}" for index, card in enumerate(torch.cuda)}
    notes = [
        f"Left out GPU {reading.index} ({reading.name}): {_why_unseen(torch)}"
        for reading in readings
        if reading.uuid not in ids
    ]
    usable = {}
    for index, card in enumerate(torch.cuda):
        reading, label = by_uuid.get(card.uuid), f"cuda:{index} ({card.name})"
        if chosen and index not in chosen:
            notes.append(f"Left out {label}: --device does not list it")
        elif fault := _why_unusable(card, reading):
            if chosen:
                raise TrainerError(f"{label} cannot be used: {fault}; choose another --device")
            notes.append(f"Left out {label}: {fault}")
        else:
            usable[index] = _describe(card, reading, ids)
            if reading is None:
                notes.append(f"The driver does not report on {label}: taking all of its memory to be free")
            elif reading.busy_percent >= BUSY_PERCENT:
                notes.append(f"Another process keeps {label} {reading.busy_percent}% busy: expect half speed")
    return [usable[index] for index in chosen or usable if index in usable], notes


def _why_unseen(torch: TorchDevices) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and torch.no_cuda in ("", "CUDA sees no card"):
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides it"
    return torch.no_cuda or "CUDA does not list it"


def _why_unusable(card: CudaCard, reading: Reading | None) -> str | None:
    if not card.has_kernels:
        return f"this torch has no kernels for compute capability {card.major}.{card.minor}"
    if reading and reading.free_memory < MIN_FREE_MEMORY:
        return f"it is in use, with only {reading.free_memory / GIB:.1f} GiB free"
    return None


def _describe(card: CudaCard, reading: Reading | None, ids: dict[str, str]) -> Device:
    known = find_gpu(card.name)
    flops = card.multiprocessors * FLOPS_PER_MULTIPROCESSOR[card.major >= 8]
    bandwidth = card.multiprocessors * BANDWIDTH_PER_MULTIPROCESSOR
    if known:
        flops, bandwidth = known.teraflops * 1e12, known.memory_gb_per_s * 1e9
    busy = reading is not None and reading.busy_percent >= BUSY_PERCENT
    share = 0.5 if busy else 1  # the driver gives two processes equal slices of time
    return Device(
        id=ids[card.uuid],
        name=card.name,
        free_memory=min(reading.free_memory, card.total_memory) if reading else card.total_memory,
        flops=flops * share,
        bandwidth=bandwidth * share,
        host_link=reading.pcie if reading else pcie_speed(3, 16),
        nvlink=reading.nvlink if reading else 0,
        nvlink_peers=frozenset(ids[uuid] for uuid in reading.nvlink_peers if uuid in ids)
        if reading
        else frozenset(),
        capability=(card.major, card.minor),
        speed_known=known is not None and not busy,
    )


def _torchrun_machines() -> int:
    count = os.environ.get("GROUP_WORLD_SIZE", "1")
    if not re.fullmatch(r"[0-9]{1,6}", count):
        raise TrainerError(f"GROUP_WORLD_SIZE is {count!r}, not torchrun's count of machines: unset it")
    return int(count)
