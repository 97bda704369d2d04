"""Starts an actor for each rank of a lease."""

import secrets
import threading
import time
from typing import Any

import msgspec
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from surefoot.core.errors import ConfigError
from surefoot.system.ray_context import visible_gpu
from surefoot.workers.ranks.executor import RankLocation
from surefoot.workers.ranks.ray import groups
from surefoot.workers.ranks.ray.actor import Rank
from surefoot.workers.ranks.ray.driver_messages import (
    PLACEMENT_VARIABLE,
    Placement,
    PlacementRequest,
)
from surefoot.workers.ranks.ray.lease import Lease
from surefoot.workers.ranks.ray.room import Node, Resources, capacity, even_cpus, without

_START_SECONDS = 300  # For Ray to start actors on resources that it has.


class Placer:
    """Serves the leases of one engine or one front, each in a thread of its own."""

    def __init__(self, environment: dict[str, str]) -> None:
        """`environment` holds variables that each rank sets for itself."""
        self._environment = environment
        self._spreader = groups.Spreader()
        self._actor: Any = ray.remote(Rank)
        self._lock = threading.Lock()
        self._each: Resources | None = None  # Settled while the first lease has taken nothing.

    def place(self, lease: Lease) -> Placement:
        request, caller = lease.request, lease.request.caller
        with self._lock:
            each = self._each = self._each or _resources_of_a_rank(request)
        if caller.group:
            bundles = groups.in_callers_group(lease, each)
        elif request.replicas:
            bundles = self._spreader.reserve(lease, each)
        else:
            bundles = groups.around_caller(lease, each)

        if request.replicas:
            first = self._start(lease, bundles, 0, each)
            leader = _get(lease, first.listen.remote())[0]
        else:
            leader = self._seat_caller(lease, bundles, each), 0
        followers = [self._start(lease, bundles, rank, each) for rank in range(1, request.ranks)]
        listening = _get(lease, *(actor.listen.remote() for actor in followers))
        # Neighbouring ranks exchange the most, so those of a node get consecutive numbers.
        listening.sort(key=lambda at: (at[0].host != leader[0].host, at[0].host))
        locations, ports = map(list, zip(leader, *listening, strict=True))
        placed = Placement(locations, ports, secrets.token_bytes(32))

        environment = dict(self._environment)
        if "GPU" not in each:  # A rank must not pick a GPU that has not been reserved for it.
            environment["CUDA_VISIBLE_DEVICES"] = ""
        for actor in followers:
            actor.follow.remote(placed.key, environment, request.timeout)
        if request.replicas:
            _measure_share(placed, request, each, *_get(lease, first.cores.remote()))
            environment[PLACEMENT_VARIABLE] = msgspec.json.encode(placed).decode()
            first.lead.remote(placed.key, environment, request.timeout, request.replicas)
        return placed

    def _seat_caller(self, lease: Lease, bundles: groups.Bundles, each: Resources) -> RankLocation:
        """An actor holds for the caller what it lacks, unless a group of our own does that."""
        caller = lease.request.caller
        own, gpu = without(each, groups.held_by(caller)), caller.gpu(0)
        if "GPU" in own or (own and caller.group):
            [given] = _get(lease, self._start(lease, bundles, 0, own).gpus.remote())
            gpu = visible_gpu(given[0]) if given else gpu
        return RankLocation(ray.util.get_node_ip_address(), gpu)

    def _start(self, lease: Lease, bundles: groups.Bundles, rank: int, needs: Resources) -> Any:
        with self._lock:  # Ray exports the class at its first use, which is not thread-safe.
            actor = self._actor.options(
                num_cpus=needs.get("CPU", 0),
                num_gpus=needs.get("GPU", 0),
                runtime_env=lease.request.caller.runtime_env,
                scheduling_strategy=PlacementGroupSchedulingStrategy(
                    bundles.group, bundles.indices[rank]
                ),
            ).remote()
        lease.cleanup.callback(ray.kill, actor)
        return actor


def _offers(request: PlacementRequest) -> list[Node]:
    caller = request.caller
    return groups.callers_bundles(caller) if caller.group else groups.cluster_nodes()


def _resources_of_a_rank(request: PlacementRequest) -> Resources:
    offers = _offers(request)
    if request.gpus or (request.gpus is None and any("GPU" in each.total for each in offers)):
        # A group that was made for vLLM has bundles of a GPU alone.
        return {"GPU": 1} if request.caller.group else {"CPU": 1, "GPU": 1}
    if request.replicas and not request.threads:
        return {"CPU": even_cpus(offers, request.ranks * request.replicas.count)}
    return {"CPU": request.threads or 1}


def _measure_share(
    placed: Placement, request: PlacementRequest, each: Resources, cores: int
) -> None:
    """Fills in a replica's share of its nodes. The first of them has `cores`."""
    assert request.replicas
    hosts = [location.host for location in placed.locations]
    totals = {node.host: node.total for node in groups.cluster_nodes()}
    cpus = each.get("CPU", 1)
    placed.threads = max(1, int(min(cpus, cores * cpus // totals[hosts[0]].get("CPU", 1))))
    fitting = (capacity(totals[host], each) // hosts.count(host) for host in hosts)
    placed.sharers = min(request.replicas.count, max(1, *fitting))


def _get(lease: Lease, *calls: Any) -> list[Any]:
    deadline = time.monotonic() + _START_SECONDS
    while calls and ray.wait(list(calls), num_returns=len(calls), timeout=0.5)[1]:
        lease.check()
        if time.monotonic() > deadline:
            raise ConfigError(
                f"Ray has not started the ranks within {_START_SECONDS} s. Other actors may hold "
                "their bundles of the placement group. See `ray status -v`."
            )
    return list(ray.get(list(calls)))
