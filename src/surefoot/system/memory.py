"""How much memory this process may use, on its machine and within its cgroup."""

import ctypes
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from surefoot.system.cgroups import cgroup_folders, read_setting

# For each version of cgroups: the limit, the usage, and the prefix of the entries in `memory.stat`.
_CGROUP_FILES = (
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ("memory.max", "memory.current", ""),
)
_left_to_others = 0  # In bytes.


class Memory(NamedTuple):
    total: int
    free: int


def memory(root: Path = Path("/")) -> Memory:
    machine = psutil.virtual_memory()
    limits = [Memory(machine.total, machine.available), *_cgroup_limits(root)]
    free = min(limit.free for limit in limits) - _left_to_others
    return Memory(min(limit.total for limit in limits), max(free, 0))


def keep_to_share(shares: int) -> None:
    """From now on, `memory` counts only one of so many equal parts of what is free now."""
    global _left_to_others
    _left_to_others += memory().free * (shares - 1) // shares


def machine_id() -> str:
    """The same for all that run on one kernel, whatever their containers or addresses."""
    return read_setting(Path("/proc/sys/kernel/random/boot_id")) or socket.gethostname()


def _cgroup_limits(root: Path) -> Iterator[Memory]:
    for folder in cgroup_folders("memory", root):
        for limit_file, usage_file, prefix in _CGROUP_FILES:
            limit = read_setting(folder / limit_file)
            if limit.isdecimal():  # Else it is "max", or this is the other version.
                usage = int(read_setting(folder / usage_file) or 0)
                stats = dict(map(str.split, read_setting(folder / "memory.stat").splitlines()))
                # The page cache, which holds the checkpoint just read, can be reclaimed.
                cache = sum(int(stats.get(prefix + k, 0)) for k in ("active_file", "inactive_file"))
                yield Memory(int(limit), int(limit) - usage + cache)


def trim_heap() -> None:
    """Temporary tensors fragment the heap, and glibc would keep hundreds of MB of the holes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
