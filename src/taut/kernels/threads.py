"""How many threads this process can really keep busy."""

import contextlib
import os
from pathlib import Path


def default_threads(root: Path = Path("/")) -> int:
    """The least of the CPUs that we may run on, their physical cores, and the container's quota."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    # Two threads on one core share its vector units, and would only spin against each other.
    cores = {_read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    return max(1, min([len(cores), *_quotas(root)]))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (OSError, ValueError):
        return ""


def _quotas(root: Path) -> list[int]:
    """Whole CPUs, for our control group and each above it. A fraction more would only get us throttled."""
    groups = {Path()}
    for line in _read(root / "proc/self/cgroup").splitlines():
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups |= {group, *group.parents}
    quotas = []
    for group in groups:
        new, old = root / "sys/fs/cgroup" / group, root / "sys/fs/cgroup/cpu" / group
        text = _read(new / "cpu.max") or f"{_read(old / 'cpu.cfs_quota_us')} {_read(old / 'cpu.cfs_period_us')}"
        with contextlib.suppress(ValueError):  # "max", or no such files.
            quota, period = map(int, text.split())
            if quota > 0 and period > 0:
                quotas.append(quota // period)
    return quotas
