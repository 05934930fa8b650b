"""Find how many cores and how much memory this process may use, also inside a container.

On Linux, each function reads /proc and /sys under `root`, so that a test can supply its own. Other systems need psutil.
"""

import contextlib
import os
import re
import sys
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Return the number of physical cores that this process may run on, or the container's CPU quota if less.

    On Apple silicon, only the performance cores count.
    """
    if sys.platform != "linux":
        return _desktop_cores()
    cpus = os.sched_getaffinity(0)
    # Two threads on one core share its vector units, and would only spin against each other.
    cores = {_read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    return max(1, min([len(cores), *_cpu_quotas(root)]))


def available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that this process can still take: the least that the machine, cgroups and ulimit -m allow."""
    if sys.platform != "linux":
        import psutil

        return int(psutil.virtual_memory().available)
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [1024 * size for size in _numbers(root / "proc/meminfo", r"^MemAvailable:\s+(\d+)")]
    for group in _cgroups(root):
        for folder, name in [("sys/fs/cgroup", "memory.max"), ("sys/fs/cgroup/memory", "memory.limit_in_bytes")]:
            taken = sum(_numbers(root / folder / group / "memory.stat", r"^(?:anon|total_rss) (\d+)"))
            limits += [limit - taken for limit in _numbers(root / folder / group / name, r"^(\d+)$")]
    if (resident := resource.getrlimit(resource.RLIMIT_RSS)[0]) != resource.RLIM_INFINITY:
        limits.append(resident - 1024 * sum(_numbers(root / "proc/self/status", r"^RssAnon:\s+(\d+)")))
    return max(0, min(limits))


def _desktop_cores() -> int:
    if sys.platform == "darwin" and (cores := _apple_performance_cores()):
        return cores
    import psutil

    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, len(psutil.Process().cpu_affinity())) if sys.platform == "win32" else cores


def _apple_performance_cores() -> int:
    """Return the number of the fastest kind of core, or 0 on a Mac whose cores are all alike."""
    import ctypes

    cores = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(cores))
    name = b"hw.perflevel0.physicalcpu"
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(cores), ctypes.byref(size), None, ctypes.c_size_t(0))
    return cores.value


def _cpu_quotas(root: Path) -> list[int]:
    """Return each cgroup's quota in whole CPUs. Rounding up would get the process throttled."""
    quotas = []
    for group in _cgroups(root):
        v2, v1 = root / "sys/fs/cgroup" / group, root / "sys/fs/cgroup/cpu" / group
        text = _read(v2 / "cpu.max") or f"{_read(v1 / 'cpu.cfs_quota_us')} {_read(v1 / 'cpu.cfs_period_us')}"
        with contextlib.suppress(ValueError):  # The quota is "max", or the files do not exist.
            quota, period = map(int, text.split())
            if quota > 0 and period > 0:
                quotas.append(quota // period)
    return quotas


def _cgroups(root: Path) -> set[Path]:
    """Return this process's cgroups and all their ancestors, since any of them may set a limit."""
    groups = {Path()}
    for line in _read(root / "proc/self/cgroup").splitlines():
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups |= {group, *group.parents}
    return groups


def _numbers(path: Path, pattern: str) -> list[int]:
    return [int(number) for number in re.findall(pattern, _read(path), re.MULTILINE)]


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except (OSError, ValueError):
        return ""
