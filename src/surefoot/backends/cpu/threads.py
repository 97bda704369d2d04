"""How many threads this process can keep busy, and on which cores."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from surefoot.system.cgroups import cgroup_folders, read_setting


def default_threads(root: Path = Path("/")) -> int:
    """One per physical core that the affinity mask allows, within the cgroup's quota."""
    cores = len(_cores(root)) or psutil.cpu_count(logical=False) or 1
    return max(1, min([cores, *_quotas(root)]))


@contextmanager
def pinned(index: int, ranks: int, root: Path = Path("/")) -> Iterator[int]:
    """Keep this thread, and those that it starts, on the cores of one of a machine's ranks.

    Yields the rank's number of threads. Memory lies on the node of the core that first writes it,
    so the weights and the KV follow. Where pinning is impossible or forbidden, nothing is pinned.
    """
    threads = max(1, default_threads(root) // ranks)
    with confined(rank_cpus(index, ranks, root)):
        yield threads


@contextmanager
def confined(cpus: set[int]) -> Iterator[None]:
    """Keep this thread on these CPUs for a while, if there are any and that is allowed."""
    before = os.sched_getaffinity(0) if cpus else set()
    _set_affinity(cpus)
    try:
        yield
    finally:
        _set_affinity(before)


def rank_cpus(index: int, ranks: int, root: Path = Path("/")) -> set[int]:
    """An even share of the cores, taken node by node. Empty if there are too few."""
    cores = _cores(root)
    if len(cores) < ranks:
        return set()
    return set().union(*cores[index * len(cores) // ranks : (index + 1) * len(cores) // ranks])


def _set_affinity(cpus: set[int]) -> None:
    if cpus:
        with suppress(OSError):
            os.sched_setaffinity(0, cpus)


def _cores(root: Path) -> list[set[int]]:
    """The allowed CPUs of each physical core, by NUMA node. Empty where the system has no mask."""
    cores: dict[str | int, set[int]] = {}
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in sorted(allowed)}
    for cpu in sorted(folders, key=lambda cpu: [node.name for node in folders[cpu].glob("node*")]):
        siblings = read_setting(folders[cpu] / "topology/thread_siblings_list")
        cores.setdefault(siblings or cpu, set()).add(cpu)
    return list(cores.values())


def _quotas(root: Path) -> Iterator[int]:
    """In whole cores, rounded down: a throttled thread would stall all the others."""
    for folder in cgroup_folders("cpu", root):
        version_1 = [read_setting(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = read_setting(folder / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():
            yield int(quota) // int(period)
