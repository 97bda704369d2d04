"""Finds a placement group for the ranks of a lease: the caller's own, or a new one."""

import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup

from surefoot.core.errors import NoRoom
from surefoot.system.ray_context import RayContext
from surefoot.workers.ranks.ray.lease import Lease
from surefoot.workers.ranks.ray.room import (
    Node,
    Resources,
    capacity,
    choose_nodes,
    describe,
    shortage,
    without,
)

_NODE_LABEL = "ray.io/node-id"
_ANY_BUNDLE = -1
_PLACE_SECONDS = 60  # For Ray to reserve resources that seem to be free,
_CHOSEN_SECONDS = 5  # and to do so on the nodes of our choice.
_REPORT_SECONDS = 1  # For Ray to report resources as free that have been given back.
_PROBE_SECONDS = 2


class Bundles(NamedTuple):
    group: PlacementGroup
    indices: list[int]  # Of each rank's bundle.


def held_by(caller: RayContext) -> Resources:
    return {"CPU": caller.cpus, "GPU": len(caller.gpus)}


def cluster_nodes() -> list[Node]:
    free = available_resources_per_node()
    return [
        Node(id := node["NodeID"], node["NodeManagerAddress"], node["Resources"], free.get(id, {}))
        for node in ray.nodes()
        if node["Alive"]
    ]


def callers_bundles(caller: RayContext) -> list[Node]:
    """Ray does not say which one the caller is in. It counts as the first that it would fit."""
    table = ray.util.placement_group_table(_callers_group(caller))
    hosts = {node.id: node.host for node in cluster_nodes()}
    bundles, held = [], held_by(caller)
    for index, total in sorted(table["bundles"].items()):
        id, free = table["bundles_to_node_id"][index], total
        if hosts.get(id) == caller.host and not without(held, total):
            free, held = without(total, held), {}
        bundles.append(Node(id, hosts.get(id, "no node"), total, free))
    return bundles


def in_callers_group(lease: Lease, each: Resources) -> Bundles:
    request, caller = lease.request, lease.request.caller
    bundles, indices = callers_bundles(caller), [_ANY_BUNDLE] * request.ranks
    if request.replicas:
        problem = shortage(bundles, each, request.ranks * request.replicas.count, None, {})
    else:
        problem = shortage(bundles, each, request.ranks, caller.host, held_by(caller))
    if problem:
        raise NoRoom(f"This actor's placement group {problem}")
    if not request.replicas:
        own = without(each, held_by(caller))
        fits = [bundle.host == caller.host and not without(own, bundle.free) for bundle in bundles]
        indices[0] = fits.index(True)
    return Bundles(_callers_group(caller), indices)


def around_caller(lease: Lease, each: Resources) -> Bundles:
    host, held = ray.util.get_node_ip_address(), held_by(lease.request.caller)
    bundles = [without(each, held) | {f"node:{host}": 0.001}]
    bundles += [dict(each) for _ in range(1, lease.request.ranks)]
    # GPUs want the fast links within a node. CPUs want the memory bandwidth of many nodes.
    group = ray.util.placement_group(bundles, "PACK" if "GPU" in each else "SPREAD")
    lease.cleanup.callback(ray.util.remove_placement_group, group)
    _await_room(group, lease, each, host, held, set())
    return Bundles(group, list(range(len(bundles))))


class Spreader:
    """Reserves a group for each replica of a server, so that a lost node takes few of them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._nodes: dict[Lease, list[str]] = {}  # Of each rank.

    def reserve(self, lease: Lease, each: Resources) -> Bundles:
        bundles = [dict(each) for _ in range(lease.request.ranks)]
        cut_off = _cut_off_nodes()
        with self._lock:
            group = self._on_chosen_nodes(lease, bundles, cut_off)
        if not group:  # Anywhere, then. An autoscaler sees what a waiting group lacks.
            selector = {_NODE_LABEL: f"!in({','.join(cut_off)})"} if cut_off else {}
            group = _new_group(bundles, [selector] * len(bundles))
            lease.cleanup.callback(ray.util.remove_placement_group, group)
            _await_room(group, lease, each, None, {}, cut_off)
            table = ray.util.placement_group_table(group)
            with self._lock:
                self._nodes[lease] = list(table["bundles_to_node_id"].values())
        return Bundles(group, list(range(len(bundles))))

    def _on_chosen_nodes(
        self, lease: Lease, bundles: list[dict[str, float]], cut_off: set[str]
    ) -> PlacementGroup | None:
        if ended := [other for other in self._nodes if other.ended]:
            time.sleep(_REPORT_SECONDS)
        for other in ended:
            del self._nodes[other]
        lease.check()
        ranks = Counter(id for ids in self._nodes.values() for id in ids)
        replicas = Counter(id for ids in self._nodes.values() for id in set(ids))
        each = bundles[0]
        room = {  # Ray's count of what is free may not yet know of our last reservations.
            node.id: min(capacity(node.free, each), capacity(node.total, each) - ranks[node.id])
            for node in cluster_nodes()
            if node.id not in cut_off
        }
        if not (chosen := choose_nodes(room, replicas, len(bundles))):
            return None
        group = _new_group(bundles, [{_NODE_LABEL: id} for id in chosen])
        if not group.wait(_CHOSEN_SECONDS):
            ray.util.remove_placement_group(group)
            return None
        lease.cleanup.callback(ray.util.remove_placement_group, group)
        self._nodes[lease] = chosen
        return group


def _callers_group(caller: RayContext) -> PlacementGroup:
    assert caller.group
    return PlacementGroup(ray.PlacementGroupID.from_hex(caller.group))


def _new_group(bundles: list[dict[str, float]], selectors: list[dict[str, str]]) -> PlacementGroup:
    group: PlacementGroup = ray.util.placement_group(
        bundles, "PACK", bundle_label_selector=selectors
    )
    return group


def _cut_off_nodes() -> set[str]:
    """Ray takes up to a minute to give up on a node, and until then would place ranks there."""

    def answers(node: dict[str, Any]) -> bool:
        address = node["NodeManagerAddress"], node["NodeManagerPort"]
        try:
            socket.create_connection(address, _PROBE_SECONDS).close()
        except OSError:
            return False
        return True

    nodes = [node for node in ray.nodes() if node["Alive"]]
    with ThreadPoolExecutor(64) as pool:
        answered = pool.map(answers, nodes)
    return {node["NodeID"] for node, ok in zip(nodes, answered, strict=True) if not ok}


def _await_room(
    group: PlacementGroup,
    lease: Lease,
    each: Resources,
    host: str | None,
    held: Resources,
    cut_off: set[str],
) -> None:
    """A cluster may be growing, or freeing the resources of a group that we replace."""
    request, began, warned = lease.request, time.monotonic(), False
    while not group.wait(1):
        lease.check()
        waited = time.monotonic() - began
        nodes = [node for node in cluster_nodes() if node.id not in cut_off]
        if problem := shortage(nodes, each, request.ranks, host, held):
            problem = f"The Ray cluster {problem}"
            if cut_off:
                problem += f" {len(cut_off)} more of its nodes cannot be reached."
            if request.address is None or waited > request.timeout:
                raise NoRoom(problem)
            if not warned:
                lease.warn(f"{problem} Waiting {request.timeout:g} s for more.")
                warned = True
        elif waited > max(request.timeout, _PLACE_SECONDS):
            raise NoRoom(
                f"Ray has not placed the ranks within {waited:.0f} s, although it seems to have "
                f"{describe(each, each)} free for each. See `ray status -v`."
            )
