"""Reserves a bundle of resources for each rank, and starts an actor in it."""

import logging
import os
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from surefoot.core.errors import ConfigError
from surefoot.workers.ranks.executor import RankLocation
from surefoot.workers.ranks.ray.actor import Rank
from surefoot.workers.ranks.ray.driver_messages import Placement, PlacementRequest

logger = logging.getLogger(__name__)

_PLACE_SECONDS = 60  # For Ray to reserve resources that seem to be free.
_START_SECONDS = 300  # For Ray to start actors on resources that it has.

Resources = Mapping[str, float]


def place(request: PlacementRequest, environment: dict[str, str], cleanup: ExitStack) -> Placement:
    """`environment` holds variables that each follower sets for itself."""
    host = ray.util.get_node_ip_address()
    bundles = [dict(request.resources) for _ in range(request.ranks)]
    bundles[0][f"node:{host}"] = 0.001
    # GPUs want the fast links within a node. CPUs want the memory bandwidth of many nodes.
    group = ray.util.placement_group(bundles, "PACK" if "GPU" in request.resources else "SPREAD")
    cleanup.callback(ray.util.remove_placement_group, group)
    _await_resources(group, request, host)

    def start(rank: int) -> Any:
        actor = ray.remote(Rank).options(
            num_cpus=request.resources["CPU"],
            num_gpus=request.resources.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
        )
        handle: Any = actor.remote()
        cleanup.callback(ray.kill, handle)
        return handle

    followers = [start(rank) for rank in range(1, request.ranks)]
    gpu = _own_gpu(start(0)) if "GPU" in request.resources else 0
    addresses = ray.get([actor.listen.remote() for actor in followers], timeout=_START_SECONDS)
    key = secrets.token_bytes(32)
    for actor in followers:
        actor.follow.remote(key, environment)
    # An actor sees only the GPU that it was given.
    locations = [RankLocation(host, gpu), *(RankLocation(address, 0) for address, _ in addresses)]
    return Placement(locations, [port for _, port in addresses], key)


def _own_gpu(placeholder: Any) -> int:
    (given,) = ray.get(placeholder.gpus.remote(), timeout=_START_SECONDS)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return int(given)
    if given not in visible.split(","):
        raise ConfigError(
            f"Ray gives rank 0 GPU {given}, which CUDA_VISIBLE_DEVICES hides from it."
        )
    return visible.split(",").index(given)


def _await_resources(group: Any, request: PlacementRequest, host: str) -> None:
    """A cluster may be growing, or freeing the resources of a group that we replace."""
    began, warned = time.monotonic(), False
    while not group.wait(1):
        waited = time.monotonic() - began
        alive = [node for node in ray.nodes() if node["Alive"]]
        nodes = [(node["NodeManagerAddress"], node["Resources"]) for node in alive]
        if problem := shortage(request, host, nodes, ray.available_resources()):
            if request.address is None or waited > request.timeout:
                raise ConfigError(problem)
            if not warned:
                logger.warning("%s Waiting %g s for more.", problem, request.timeout)
                warned = True
        elif waited > max(request.timeout, _PLACE_SECONDS):
            # Ray's public API does not say which node the free resources are on.
            raise ConfigError(
                f"Ray has not placed the ranks within {waited:.0f} s. Each needs "
                f"{_describe(request, request.resources)} free on one node, and rank 0 needs "
                f"them on this one, {host}. See `ray status -v`."
            )


def shortage(
    request: PlacementRequest, host: str, nodes: Sequence[tuple[str, Resources]], free: Resources
) -> str | None:
    """What is missing, given each node's address and resources, and what is free on all of them."""

    def capacity(resources: Resources) -> int:
        return min(int(resources.get(name, 0) // each) for name, each in request.resources.items())

    room = min(capacity(free), sum(capacity(resources) for _, resources in nodes))
    if room < request.ranks:
        lack = f"has room for {room} of the {request.ranks} ranks"
    elif not any(capacity(resources) for address, resources in nodes if address == host):
        lack = f"has no room on this node, {host}, where rank 0 must run"
    else:
        return None
    listed = "; ".join(f"{_describe(request, has)} on {address}" for address, has in nodes)
    return (
        f"The Ray cluster {lack}. Each rank needs {_describe(request, request.resources)}. "
        f"It has {listed}. Free: {_describe(request, free)}."
    )


def _describe(request: PlacementRequest, resources: Resources) -> str:
    return " and ".join(f"{resources.get(name, 0):g} {name}" for name in request.resources)
