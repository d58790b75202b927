"""The memory and processors that this process may use, within its container's limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")


def available_memory(root: Path = ROOT) -> int:
    limits = [int(psutil.virtual_memory().available)]
    for folder in _control_groups(root, "memory"):
        for limit_file, usage_file, cache_key in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            if limit := _numbers(folder / limit_file):
                statistics = _read(folder / "memory.stat").split()
                cache = dict(zip(statistics[::2], statistics[1::2], strict=False)).get(cache_key, "0")
                # The kernel drops idle file cache before it kills anything.
                in_use = max(0, sum(_numbers(folder / usage_file)) - int(cache))
                limits.append(max(0, limit[0] - in_use))
    return min(limits)


def cpu_threads(root: Path = ROOT) -> int:
    """Threads worth starting: physical cores, unless the affinity mask or a quota allows fewer."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for folder in _control_groups(root, "cpu"):
        version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        match _numbers(folder / "cpu.max") or version_1:
            case [quota, period] if period:
                limits.append(math.ceil(quota / period))
    return max(1, min(limits))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, in cgroup v2 and v1: a limit on any of them binds."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").strip().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            base = mount / controller if controllers else mount
            yield from (base / ancestor for ancestor in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """Leaves out "max" and -1, which mean no limit."""
    return [int(word) for word in _read(path).split() if word.isdecimal()]


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
