"""Cores and memory, on made-up /proc and /sys folders."""

import os
import sys

import pytest

from taut.system.machine import available_memory, usable_cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these folders")
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"sys/fs/cgroup/cpu.max": "150000 100000"}, 1),
        ({"sys/fs/cgroup/cpu.max": "20000 100000"}, 1),
        ({"proc/self/cgroup": "0::/jobs/mine", "sys/fs/cgroup/jobs/cpu.max": "300000 100000"}, 3),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 8),
        ({SIBLINGS.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}, 4),
    ],
)
def test_default_is_the_least_of_affinity_cores_and_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == expected


def test_a_containers_limit_counts(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:   5000 kB\n",
        "proc/self/cgroup": "0::/pod/app\n",
        "sys/fs/cgroup/pod/app/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 1000000\nfile 2000000\n",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert available_memory(tmp_path) == 5_120_000
    (tmp_path / "sys/fs/cgroup/pod/memory.max").write_text("4000000\n")
    assert available_memory(tmp_path) == 3_000_000


def test_a_limit_on_resident_memory_counts(tmp_path, monkeypatch):
    import resource

    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/status").write_text("RssAnon:\t    1000 kB\nRssFile:\t    2000 kB\n")
    monkeypatch.setattr(resource, "getrlimit", lambda kind: {resource.RLIMIT_RSS: (5_024_000, -1)}[kind])
    assert available_memory(tmp_path) == 4_000_000
