"""Finds the cgroup files that hold a container's limits."""

from collections.abc import Iterator
from pathlib import Path


def cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """The folder of this process's group and of each group above it, in both versions of cgroups.

    Some may not exist, since a container sees only part of the hierarchy.
    """
    top = root / "sys/fs/cgroup"
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2 has a single hierarchy.
            mounts = [top]
        elif controller in controllers.split(","):
            # A mount's name may list the controllers in another order, or only one of them.
            mounts = [mount for mount in top.glob("*") if controller in mount.name.split(",")]
        else:
            continue
        group = Path(path.lstrip("/"))
        yield from (mount / level for mount in mounts for level in (group, *group.parents))


def read_setting(path: Path) -> str:
    """The contents of a file of /proc or /sys, or "" if this system does not have it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
