"""Reserves a bundle of resources for each rank, and starts an actor in it."""

import logging
import os
import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from surefoot.core.errors import ConfigError, EngineUnavailable
from surefoot.workers.ranks.executor import RankLocation
from surefoot.workers.ranks.ray.actor import Rank
from surefoot.workers.ranks.ray.messages import Order, Placed

logger = logging.getLogger(__name__)

_START_SECONDS = 300  # For Ray to start actors on resources that it has.

Resources = Mapping[str, float]


def place(order: Order, cleanup: ExitStack) -> Placed:
    host = ray.util.get_node_ip_address()
    bundles = [dict(order.resources) for _ in range(order.ranks)]
    bundles[0][f"node:{host}"] = 0.001
    # GPUs want the fast links within a node. CPUs want the memory bandwidth of many nodes.
    group = ray.util.placement_group(bundles, "PACK" if "GPU" in order.resources else "SPREAD")
    cleanup.callback(ray.util.remove_placement_group, group)
    _await_resources(group, order, host)

    def start(rank: int) -> Any:
        actor = ray.remote(Rank).options(
            num_cpus=order.resources["CPU"],
            num_gpus=order.resources.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
        )
        handle: Any = actor.remote()
        cleanup.callback(ray.kill, handle)
        return handle

    followers = [start(rank) for rank in range(1, order.ranks)]
    gpu = _own_gpu(start(0)) if "GPU" in order.resources else 0
    addresses = ray.get([actor.listen.remote() for actor in followers], timeout=_START_SECONDS)
    key = secrets.token_bytes(32)
    for actor in followers:
        actor.follow.remote(key)
    # An actor sees only the GPU that it was given.
    locations = [RankLocation(host, gpu), *(RankLocation(address, 0) for address, _ in addresses)]
    return Placed(locations, [port for _, port in addresses], key)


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


def _await_resources(group: Any, order: Order, host: str) -> None:
    """A cluster may be growing, or freeing the resources of a group that we replace."""
    began, warned = time.monotonic(), False
    while not group.wait(1):
        waited = time.monotonic() - began
        free = ray._private.state.available_resources_per_node()
        nodes = [(node["NodeManagerAddress"], free.get(node["NodeID"], {})) for node in ray.nodes()]
        if problem := shortage(order, host, nodes):
            if order.address is None or waited > order.patience:
                raise ConfigError(problem)
            if not warned:
                logger.warning("%s Waiting %g s for more.", problem, order.patience)
                warned = True
        elif waited > _START_SECONDS:
            raise EngineUnavailable(f"Ray has not placed the ranks within {_START_SECONDS} s.")


def shortage(order: Order, host: str, nodes: Iterable[tuple[str, Resources]]) -> str | None:
    """What is missing, given each node's address and free resources."""
    nodes = [(address, free) for address, free in nodes if free]  # A dead node has none.

    def seats(free: Resources) -> int:
        return min(int(free.get(name, 0) // amount) for name, amount in order.resources.items())

    def spell(resources: Resources) -> str:
        return " and ".join(f"{resources.get(name, 0):g} {name}" for name in order.resources)

    room = sum(seats(free) for _, free in nodes)
    if room < order.ranks:
        lack = f"has room for {room} of the {order.ranks} ranks"
    elif not any(seats(free) for address, free in nodes if address == host):
        lack = f"has no room on this node, {host}, where rank 0 must run"
    else:
        return None
    listed = "; ".join(f"{spell(free)} on {address}" for address, free in nodes) or "nothing"
    return f"The Ray cluster {lack}. Each rank needs {spell(order.resources)}. Free: {listed}."
