"""How many threads this process can keep busy."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from surefoot.core.cgroups import cgroup_folders, read_setting


def default_threads(root: Path = Path("/")) -> int:
    """One per physical core that the affinity mask allows, within the cgroup's quota."""
    return max(1, min([_physical_cores(root), *_quotas(root)]))


def _physical_cores(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    allowed = os.sched_getaffinity(0)
    return len({read_setting(root / topology.format(cpu)) or cpu for cpu in allowed})


def _quotas(root: Path) -> Iterator[int]:
    """In whole cores, rounded down: a throttled thread would stall all the others."""
    for folder in cgroup_folders("cpu", root):
        version_1 = [read_setting(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = read_setting(folder / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():
            yield int(quota) // int(period)
