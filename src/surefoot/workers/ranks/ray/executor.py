"""The `ray` executor: rank 0's side."""

import contextlib
import os
import socket

import msgspec

from surefoot.core.config import EngineConfig
from surefoot.core.errors import EngineUnavailable
from surefoot.system.channel import Channel, Failure, Log
from surefoot.system.ray_context import ray_context
from surefoot.workers.ranks.ray.client import Driver, cluster_address, connect, hang_up
from surefoot.workers.ranks.ray.driver_messages import (
    PLACEMENT_VARIABLE,
    FromDriver,
    Placement,
    PlacementRequest,
)


class RayExecutor:
    def __init__(self, config: EngineConfig, gpus: bool) -> None:
        self.sockets: list[socket.socket] = []
        with contextlib.ExitStack() as self._resources:
            if given := os.environ.get(PLACEMENT_VARIABLE):
                placed = msgspec.json.decode(given, type=Placement)
            else:
                placed = self._place(config, gpus)
            self.locations = placed.locations
            for rank in range(1, config.ranks):
                self.sockets.append(self._resources.enter_context(connect(placed, rank)))
            self._resources = self._resources.pop_all()

    def cause_of_death(self, rank: int) -> str:
        return f"on {self.locations[rank].host} has died, or its connection has broken"

    def close(self) -> None:
        self._resources.close()

    def _place(self, config: EngineConfig, gpus: bool) -> Placement:
        driver, caller = Driver(), ray_context()
        self._resources.callback(driver.close)
        needs = config.ranks, gpus, config.threads, config.watchdog_timeout
        lease = driver.lease(PlacementRequest(cluster_address(caller), caller, *needs))
        self._resources.callback(hang_up, lease)
        channel = Channel(lease, FromDriver)
        try:
            while isinstance(message := channel.receive(), Log):
                message.write()
        except EOFError:
            raise EngineUnavailable(f"Ray's driver {driver.death()}.") from None
        if isinstance(message, Failure):
            raise message.error("", "Ray could not start the ranks: ")
        assert isinstance(message, Placement)
        return message
