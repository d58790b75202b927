import os

import psutil
import pytest

from trainer.parallelism import host

MIB = 1 << 20


@pytest.fixture
def container(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(24), raising=False)

    def build(membership, files):
        for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
            path = (tmp_path / "sys/fs/cgroup" / name).resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        return tmp_path

    return build


def test_version_2_obeys_the_tightest_ancestor_and_counts_idle_cache_as_free(container):
    root = container(
        "0::/pod/app",
        {
            "pod/app/memory.max": "max",
            "pod/app/cpu.max": "250000 100000",
            "pod/memory.max": 100 * MIB,
            "pod/memory.current": 70 * MIB,
            "pod/memory.stat": f"anon 1\ninactive_file {30 * MIB}",
            "pod/cpu.max": "max 100000",
        },
    )
    assert (host.available_memory(root), host.cpu_threads(root)) == (60 * MIB, 3)


def test_version_1_in_docker_where_the_group_is_mounted_as_the_root(container):
    root = container(
        "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        {
            "memory/memory.limit_in_bytes": 100 * MIB,
            "memory/memory.usage_in_bytes": 20 * MIB,
            "cpu/cpu.cfs_quota_us": 50000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    )
    assert (host.available_memory(root), host.cpu_threads(root)) == (80 * MIB, 1)


@pytest.mark.parametrize("membership", ["", "5:memory:/\n3:cpu:/"])
def test_without_limits_the_host_decides(container, membership):
    files = {
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
    }
    root = container(membership, files)
    assert 100 * MIB < host.available_memory(root) <= psutil.virtual_memory().total
    assert host.cpu_threads(root) == 24
