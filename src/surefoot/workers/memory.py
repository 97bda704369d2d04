"""How much memory this process may use, on its machine and within its cgroup."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

# The folder, the limit, the usage, and the entry of `memory.stat` that can be reclaimed.
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_CGROUP_V2 = ("", "memory.max", "memory.current", "inactive_file")


class Memory(NamedTuple):
    total: int
    free: int


def memory(root: Path = Path("/")) -> Memory:
    machine = psutil.virtual_memory()
    limits = [Memory(machine.total, machine.available), *_cgroup_limits(root)]
    return Memory(min(limit.total for limit in limits), min(limit.free for limit in limits))


def _cgroup_limits(root: Path) -> Iterator[Memory]:
    """The limit of this process's group and of each group above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        path = Path(group.lstrip("/"))
        for level in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            try:
                limit = int((folder / limit_file).read_text())
                usage = int((folder / usage_file).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # Not visible from this container, or "max".
                continue
            # The page cache, which holds the checkpoint just read, gives way when asked.
            cache = (reclaimable, reclaimable.replace("inactive", "active"))
            yield Memory(limit, limit - usage + sum(int(stats.get(name, 0)) for name in cache))
