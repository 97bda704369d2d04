"""What rank 0 and its Ray driver say to each other."""

from msgspec import Struct

from surefoot.system.channel import Failure, Log
from surefoot.workers.ranks.executor import RankLocation


class PlacementRequest(Struct, tag=True):
    address: str | None  # Of the cluster. Without one, the driver starts its own.
    ranks: int
    resources: dict[str, float]  # Of each rank.
    timeout: float  # Seconds to wait for resources that are missing.


class Placement(Struct, tag=True):
    locations: list[RankLocation]
    ports: list[int]  # Where ranks 1 and up listen.
    key: bytes  # A secret that rank 0 sends first on each connection.


FromDriver = Placement | Log | Failure
