"""Starts each replica's process: on this machine, or wherever Ray has room."""

import logging
import os
import socket

from msgspec.structs import replace

from surefoot.backends import uses_gpu
from surefoot.core.config import EngineConfig
from surefoot.frontend.supervision.process import CHILD, EngineProcess, LocalProcess
from surefoot.frontend.supervision.protocol import Start
from surefoot.frontend.supervision.remote import RemoteProcess
from surefoot.frontend.supervision.share import Share
from surefoot.system.ray_context import ray_context
from surefoot.workers.ranks.ray.client import Driver, cluster_address
from surefoot.workers.ranks.ray.driver_messages import Placement, PlacementRequest, Replicas

logger = logging.getLogger(__name__)


class Launcher:
    def __init__(self, config: EngineConfig) -> None:
        self._cwd = os.getcwd()  # A restart must find a relative path where the first start did.
        self._caller = caller = ray_context()
        self._driver: Driver | None = None
        if config.data_parallel_size > 1 and config.distributed_executor_backend == "ray":
            # This machine may have no GPU, so "auto" is for the cluster to settle.
            gpus = None if config.device == "auto" and not config.isa else uses_gpu(config)
            self._request = PlacementRequest(
                cluster_address(caller),
                caller,
                config.ranks,
                gpus,
                config.threads,
                config.watchdog_timeout,
                Replicas(config.data_parallel_size, CHILD, self._cwd),
            )
            self._driver = Driver()

    def start(
        self, config: EngineConfig, wakeup: socket.socket, replica: int, prefix: str
    ) -> EngineProcess:
        """`prefix` goes before each line of the engine's log."""
        level = logging.getLogger("surefoot").getEffectiveLevel()
        if not self._driver:
            start = Start(config, level, Share(config.data_parallel_size, replica))
            return LocalProcess(start, self._cwd, self._caller.environment(), wakeup, prefix)

        def start_at(placed: Placement) -> Start:
            hosts = dict.fromkeys(location.host for location in placed.locations)
            logger.info("Replica %d starts on %s.", replica, ", ".join(hosts))
            threads = self._request.threads or placed.threads
            return Start(replace(config, threads=threads), level, Share(placed.sharers))

        return RemoteProcess(self._driver, self._request, start_at, wakeup, prefix)

    def close(self) -> None:
        if self._driver:
            self._driver.close()
