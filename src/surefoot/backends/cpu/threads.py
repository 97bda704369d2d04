"""How many threads this process can keep busy."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def default_threads(root: Path = Path("/")) -> int:
    """One per physical core that the affinity mask allows, within the cgroup's quota."""
    return max(1, min([_physical_cores(root), *_quotas(root)]))


def _physical_cores(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})


def _quotas(root: Path) -> Iterator[int]:
    """The quota of this process's cgroup and of each one above it, in whole cores."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / folder
            first_version = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            quota, period = _read(folder / "cpu.max").split() or first_version
            if quota.isdigit() and period.isdigit():
                # Rounded down: a throttled thread would stall all the others.
                yield int(quota) // int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
