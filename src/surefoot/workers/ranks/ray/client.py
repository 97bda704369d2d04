"""The handle on a driver's process. Nothing here imports Ray."""

import contextlib
import os
import socket
import subprocess
import threading
from importlib.util import find_spec

from surefoot.core.errors import ConfigError, EngineUnavailable
from surefoot.system.channel import frame
from surefoot.system.children import Child, cause_of_death, spawn
from surefoot.system.ray_context import RayContext
from surefoot.workers.ranks.ray.driver_messages import Placement, PlacementRequest

_CONNECT_SECONDS = 10
_LEAVE_SECONDS = 15


class Driver:
    """Any thread may use it. The process starts with the first lease, and again if it has died."""

    def __init__(self) -> None:
        if find_spec("ray") is None:
            raise ConfigError(
                "--distributed-executor-backend ray needs Ray. Install the extra `surefoot[ray]`."
            )
        self._lock = threading.RLock()  # A finalizer may call `close` in the midst of `lease`.
        self._running: tuple[Child, socket.socket] | None = None
        self._closed = False

    def lease(self, request: PlacementRequest) -> socket.socket:
        """Returns at once. `FromDriver` messages come on the socket, until `hang_up` ends it."""
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if self._closed:  # The lease ends at once.
                return ours
            if self._running and self._running[0].poll() is not None:
                self._stop()
            self._running = self._running or _start()
            with contextlib.suppress(ConnectionError):  # The lease's reader will find it closed.
                socket.send_fds(self._running[1], [b"+"], [theirs.fileno()])
                ours.sendall(frame(request))
        return ours

    def death(self) -> str:
        """Why a lease has ended from the other side, as in "exited with status 1"."""
        running = self._running
        return cause_of_death(running[0]) if running else "has been shut down"

    def close(self) -> None:
        """Ends all leases, and waits until the driver has cleared up."""
        with self._lock:
            self._closed = True
            self._stop()

    def _stop(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            hang_up(connection)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_LEAVE_SECONDS)
            process.kill()
            process.wait()


def cluster_address(caller: RayContext) -> str | None:
    address = caller.address or os.environ.get("RAY_ADDRESS") or "local"
    if "://" in address:
        raise ConfigError(
            f"RAY_ADDRESS is {address}, but Surefoot must run on a node of the cluster. Start it "
            "there, with the head's HOST:PORT as the address."
        )
    return None if address == "local" else address


def connect(placed: Placement, rank: int) -> socket.socket:
    host, port = placed.locations[rank].host, placed.ports[rank]
    try:
        connection = socket.create_connection((host, port), _CONNECT_SECONDS)
        connection.sendall(placed.key)
    except OSError as error:
        raise EngineUnavailable(
            f"Rank {rank} cannot be reached on port {port} of {host}: {error}. Every TCP port "
            "must be open between the nodes."
        ) from None
    return connection


def hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # A fork of this process may hold it too.
    connection.close()


def _start() -> tuple[Child, socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        return spawn("surefoot.workers.ranks.ray.driver", [theirs.fileno()]), ours
