"""Works out where ranks fit. Nothing here talks to Ray."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Resources = Mapping[str, float]


class Node(NamedTuple):
    """A node, or a bundle of a placement group and the node that it is on."""

    id: str
    host: str
    total: Resources
    free: Resources


def capacity(resources: Resources, each: Resources) -> int:
    """How many ranks that need `each` fit into `resources`."""
    return min(int(resources.get(name, 0) // amount) for name, amount in each.items())


def without(resources: Resources, taken: Resources) -> dict[str, float]:
    left = {name: amount - taken.get(name, 0) for name, amount in resources.items()}
    return {name: amount for name, amount in left.items() if amount > 0}


def even_cpus(nodes: Sequence[Node], ranks: int) -> int:
    """The most CPUs that each of this many ranks can have, and at least one."""
    free = [int(node.free.get("CPU", 0)) for node in nodes]
    shares = range(1, max(free, default=0) + 1)
    return max((n for n in shares if sum(cpus // n for cpus in free) >= ranks), default=1)


def choose_nodes(room: Mapping[str, int], replicas: Counter[str], ranks: int) -> list[str]:
    """The node of each rank of one more replica, or nothing if it does not fit.

    A replica is lost with any of its nodes. So it takes as few as it can, and among those the ones
    that have the fewest `replicas`. `room` counts the ranks that still fit on each.
    """
    order = sorted(room, key=lambda node: (-min(room[node], ranks), replicas[node], -room[node]))
    chosen = [node for node in order for _ in range(min(room[node], ranks))][:ranks]
    return chosen if len(chosen) == ranks else []


def shortage(
    nodes: Sequence[Node], each: Resources, ranks: int, host: str | None, held: Resources
) -> str | None:
    """What is missing, as in "has room for 2 of the 3 ranks".

    If rank 0 is the caller, it runs on `host`, and needs only what it has not `held` already.
    """
    free = [node.free for node in nodes]
    own = without(each, held)
    here = [i for i, node in enumerate(nodes) if node.host == host and not without(own, node.free)]
    for index in here[:1]:
        free[index] = without(free[index], own)
    room = bool(here) + sum(capacity(resources, each) for resources in free)
    if room < ranks:
        lack = f"has room for {room} of the {ranks} ranks"
    elif host and not here:
        lack = f"has no room on this node, {host}, where rank 0 must run"
    else:
        return None
    listed = "; ".join(
        f"{describe(node.total, each)} on {node.host}, with {describe(node.free, each)} free"
        for node in nodes
    )
    return f"{lack}. Each rank needs {describe(each, each)}. It has {listed}."


def describe(resources: Resources, each: Resources) -> str:
    return " and ".join(f"{resources.get(name, 0):g} {name}" for name in each)
