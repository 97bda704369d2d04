"""What is said over a lease, and what an engine's actor says to the front."""

from msgspec import Struct

from surefoot.system.channel import Failure, Log
from surefoot.system.ray_context import RayContext
from surefoot.workers.ranks.executor import RankLocation

# How the engine of a replica learns where its followers are, which have been started with it.
PLACEMENT_VARIABLE = "_SUREFOOT_RAY_PLACEMENT"


class Replicas(Struct):
    count: int
    module: str  # The engine's process, as `spawn` runs it,
    cwd: str  # in this folder if the node has it.


class PlacementRequest(Struct, tag=True):
    """For the ranks of one engine."""

    address: str | None  # Of the cluster. Without one, the driver starts its own.
    caller: RayContext
    ranks: int
    gpus: bool | None  # None: if the cluster has any.
    threads: int | None
    timeout: float  # Seconds to wait for resources that are missing, or for a silent peer.
    replicas: Replicas | None = None  # If None, the caller is rank 0. Else Ray places that too.


class Placement(Struct, tag=True):
    locations: list[RankLocation]
    ports: list[int]  # Where each rank's actor listens. 0 for a rank 0 that is the caller.
    key: bytes  # A secret that is sent first on each connection.
    # For a replica: the threads that each rank has room for, and the most replicas of this server
    # that may come to share one of its nodes.
    threads: int = 1
    sharers: int = 1


class Report(Struct):
    """From an engine's actor, once the engine's process has died, and for any byte that it gets."""

    death: str | None  # As in "exited with status 1".
    note: bytes  # What the process has left in the file that it was given.


FromDriver = Placement | Log | Failure
