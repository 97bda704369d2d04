"""What this process has from Ray, if anything. Nothing here imports Ray."""

import os
import sys
from typing import Any

import msgspec
from msgspec import Struct

from surefoot.core.errors import ConfigError

_VARIABLE = "_SUREFOOT_RAY_CONTEXT"


class RayContext(Struct, frozen=True):
    address: str | None = None  # Of the cluster that the process has joined,
    host: str | None = None  # and of its own node.
    runtime_env: dict[str, Any] = {}
    # Only an actor or a task has the rest.
    group: str | None = None  # The id of its placement group.
    cpus: float = 0
    gpus: tuple[str, ...] = ()  # Named as in CUDA_VISIBLE_DEVICES.

    def environment(self) -> dict[str, str]:
        """Gives a child process the same context."""
        return {_VARIABLE: msgspec.json.encode(self).decode()} if self.address else {}

    def gpu(self, index: int) -> int:
        """Where the actor's GPU of this index comes among the visible ones.

        The two differ with RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES, which leaves all visible.
        """
        own = sorted(at for at in map(_position, self.gpus) if at is not None)
        return own[index] if index < len(own) else index


def ray_context() -> RayContext:
    if not (ray := joined_ray()):
        return msgspec.json.decode(os.environ.get(_VARIABLE, "{}"), type=RayContext)
    own = ray.get_runtime_context()
    joined = str(own.gcs_address), ray.util.get_node_ip_address(), dict(own.runtime_env)
    if getattr(own.worker, "mode", None) != ray.WORKER_MODE:
        return RayContext(*joined)
    cpus, gpus = own.get_assigned_resources().get("CPU", 0), tuple(map(str, ray.get_gpu_ids()))
    return RayContext(*joined, own.get_placement_group_id(), cpus, gpus)


def joined_ray() -> Any:
    """The module `ray`, if this process is a driver or a worker. Else None."""
    ray = sys.modules.get("ray")
    return ray if ray and ray.is_initialized() else None


def visible_gpu(name: str) -> int:
    if (position := _position(name)) is None:
        raise ConfigError(f"Ray gives rank 0 GPU {name}, which CUDA_VISIBLE_DEVICES hides from it.")
    return position


def _position(name: str) -> int | None:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return int(name)
    names = visible.split(",")
    return names.index(name) if name in names else None
