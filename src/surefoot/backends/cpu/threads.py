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
    set_affinity(cpus)
    try:
        yield
    finally:
        set_affinity(before)


def rank_cpus(index: int, ranks: int, root: Path = Path("/")) -> set[int]:
    """An even share of the cores, taken node by node. Empty if there are too few."""
    cores = _cores(root)
    if len(cores) < ranks:
        return set()
    return set().union(*cores[index * len(cores) // ranks : (index + 1) * len(cores) // ranks])


def thread_cpus(threads: int, root: Path = Path("/")) -> list[list[int]]:
    """For each thread, the allowed CPUs of its NUMA node. Empty if they all lie on one.

    Nodes get neighbouring threads, and as many as their share of the cores.
    """
    cores = [(_node(min(core), root), core) for core in _cores(root)]
    nodes: dict[str, list[int]] = {}
    for node, core in cores:
        nodes.setdefault(node, []).extend(core)
    if len(nodes) < 2:
        return []
    return [sorted(nodes[cores[i * len(cores) // threads][0]]) for i in range(threads)]


def set_affinity(cpus: set[int]) -> None:
    if cpus:
        with suppress(OSError):
            os.sched_setaffinity(0, cpus)


def _cores(root: Path) -> list[set[int]]:
    """The allowed CPUs of each physical core, by NUMA node. Empty where the system has no mask."""
    cores: dict[str | int, set[int]] = {}
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    for cpu in sorted(allowed, key=lambda cpu: (_node(cpu, root), cpu)):
        siblings = read_setting(_folder(cpu, root) / "topology/thread_siblings_list")
        cores.setdefault(siblings or cpu, set()).add(cpu)
    return list(cores.values())


def _node(cpu: int, root: Path) -> str:
    return min((node.name for node in _folder(cpu, root).glob("node*")), default="")


def _folder(cpu: int, root: Path) -> Path:
    return root / f"sys/devices/system/cpu/cpu{cpu}"


def _quotas(root: Path) -> Iterator[int]:
    """In whole cores, rounded down: a throttled thread would stall all the others."""
    for folder in cgroup_folders("cpu", root):
        version_1 = [read_setting(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = read_setting(folder / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():
            yield int(quota) // int(period)
