"""Where a container's limits are written."""

from collections.abc import Iterator
from pathlib import Path


def cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """The folder of this process's group and of each group above it, in both versions of cgroups.

    Some may not exist, since a container sees only part of the hierarchy.
    """
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def read_setting(path: Path) -> str:
    """A file of /proc or /sys, or nothing where this system has none."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
