"""Rank 0's side. Ray itself lives in a child, the driver, and so leaves this process as it is."""

import contextlib
import os
import socket
import subprocess
import sys
from importlib.util import find_spec

from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError, EngineUnavailable
from surefoot.system.channel import Channel, Failure, Log
from surefoot.system.children import cause_of_death, spawn
from surefoot.workers.ranks.ray.driver_messages import FromDriver, Placement, PlacementRequest

_CONNECT_SECONDS = 30
_LEAVE_SECONDS = 15


class RayExecutor:
    def __init__(self, config: EngineConfig, gpus: bool) -> None:
        if find_spec("ray") is None:
            raise ConfigError(
                "--distributed-executor-backend ray needs Ray. Install the extra `surefoot[ray]`."
            )
        resources = {"CPU": 1.0, "GPU": 1.0} if gpus else {"CPU": float(config.threads or 1)}
        request = PlacementRequest(
            _address(), config.tensor_parallel_size, resources, config.watchdog_timeout
        )
        self.sockets: list[socket.socket] = []
        ours, theirs = socket.socketpair()
        with theirs:
            self._driver = spawn("surefoot.workers.ranks.ray.driver", [theirs.fileno()])
        self._channel = Channel(ours, FromDriver)
        try:
            self._channel.send(request)
            placed = self._await_placement()
            self.locations = placed.locations
            for rank, port in enumerate(placed.ports, 1):
                self._connect(rank, port, placed.key)
        except BaseException:
            self.close()
            raise

    def cause_of_death(self, rank: int) -> str:
        return f"on {self.locations[rank].host} has died, or its connection has broken"

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)  # Tells the driver to clear up.
        for connection in (*self.sockets, self._channel.socket):
            connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._driver.wait(_LEAVE_SECONDS)
        self._driver.kill()
        self._driver.wait()

    def _await_placement(self) -> Placement:
        try:
            while isinstance(message := self._channel.receive(), Log):
                message.write()
        except EOFError:
            raise EngineUnavailable(f"Ray's driver {cause_of_death(self._driver)}.") from None
        if isinstance(message, Failure):
            raise message.error("", "Ray could not start the ranks: ")
        assert isinstance(message, Placement)
        return message

    def _connect(self, rank: int, port: int, key: bytes) -> None:
        host = self.locations[rank].host
        try:
            self.sockets.append(socket.create_connection((host, port), _CONNECT_SECONDS))
            self.sockets[-1].sendall(key)
        except OSError as error:
            raise EngineUnavailable(
                f"Rank {rank} cannot be reached on port {port} of {host}: {error}. The ranks need "
                "every TCP port open between their nodes."
            ) from None


def joined_cluster() -> str | None:
    """The address of the cluster that this process is a driver of, if any."""
    ray = sys.modules.get("ray")
    return str(ray.get_runtime_context().gcs_address) if ray and ray.is_initialized() else None


def _address() -> str | None:
    address = joined_cluster() or os.environ.get("RAY_ADDRESS") or "local"
    if "://" in address:
        raise ConfigError(
            f"RAY_ADDRESS is {address}, but rank 0 must run on a node of the cluster. Start it "
            "there, with the head's HOST:PORT as the address."
        )
    return None if address == "local" else address
