"""The Ray driver: `python -m surefoot.workers.ranks.ray.driver PARENT_PID SOCKET_FD`.

Each lease comes over the socket as a descriptor. When the parent is gone, the driver clears up.
"""

import contextlib
import logging
import os
import queue
import secrets
import select
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import psutil

from surefoot.core.errors import ConfigError
from surefoot.system.channel import Failure
from surefoot.system.children import ignore_shutdown_signals
from surefoot.workers.ranks.ray.driver_messages import Placement, PlacementRequest
from surefoot.workers.ranks.ray.lease import Lease
from surefoot.workers.ranks.ray.node import start_node

# Ray reads these as it is imported.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite the name, all that this does on Linux is to keep Ray from finding an address for
    # itself by connecting a socket towards 8.8.8.8. It then takes the one given, or loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_LOCAL = {
    "RAY_AUTH_MODE": "token",  # Or else any user of the machine could run code on the cluster.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "AUTOSCALER_METRIC_PORT": "0",  # Any free port, since another cluster may need the default.
    "RAY_worker_niceness": "0",  # At its default, 15, any busy process would starve the ranks.
    "RAY_memory_monitor_refresh_ms": "0",  # It would kill a rank for a machine that is nearly full.
}
_LOGGING: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_CONNECT_SECONDS = 10
_RELEASE_SECONDS = 5
_KILL_SECONDS = 5


def main(parent: int, socket_fd: int) -> NoReturn:
    ignore_shutdown_signals()
    os.environ.update(QUIET)
    arrivals: queue.SimpleQueue[int] = queue.SimpleQueue()
    serving: dict[Lease, threading.Thread] = {}
    cleanup = contextlib.ExitStack()

    def listen() -> NoReturn:
        try:
            _receive_leases(parent, socket.socket(fileno=socket_fd), arrivals)
        finally:
            _clean_up(serving.copy(), cleanup)

    threading.Thread(target=listen).start()
    place = None
    while True:
        try:
            lease = Lease(arrivals.get())
        except EOFError:
            continue
        try:
            # In this thread, since Ray's processes die with the one that has started them.
            place = place or _open_cluster(lease.request, cleanup)
        except Exception as error:
            lease.channel.send(Failure.of(error))
            continue
        for over in [each for each, thread in serving.items() if not thread.is_alive()]:
            del serving[over]
        thread = threading.Thread(target=lease.serve, args=[place])
        thread.start()
        serving[lease] = thread


def _open_cluster(
    request: PlacementRequest, cleanup: contextlib.ExitStack
) -> Callable[[Lease], Placement]:
    # The token may have come from --hf-token, which other nodes know nothing of.
    environment = {"HF_TOKEN": os.environ["HF_TOKEN"]} if "HF_TOKEN" in os.environ else {}
    if request.address:
        _join_cluster(request.address, request.caller.host)
    else:
        environment["HOME"] = os.path.expanduser("~")  # The cluster gets another one.
        _start_cluster(request, cleanup)
    ignore_shutdown_signals()  # Ray has put in a handler of its own.
    from surefoot.workers.ranks.ray.placement import Placer

    return Placer(environment).place


def _join_cluster(address: str, host: str | None) -> None:
    _check_reachable(address)
    import ray

    try:
        ray.init(address, _node_ip_address=host, **_LOGGING)
    except ConnectionError as error:
        raise ConfigError(
            f"This machine must be a node of the Ray cluster at {address}. Join it with "
            f"`ray start`. Ray says: {error}"
        ) from None


def _check_reachable(address: str) -> None:
    """Fail at once, where `ray.init` would retry for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        raise ConfigError(f"RAY_ADDRESS must be HOST:PORT, auto or local, not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ConfigError(f"No Ray cluster answers at RAY_ADDRESS, {address}: {error}.") from None


def _start_cluster(request: PlacementRequest, cleanup: contextlib.ExitStack) -> None:
    os.environ.update(_LOCAL, RAY_AUTH_TOKEN=secrets.token_hex(32))
    # Not under TMPDIR, which may be too long for the paths of Ray's sockets.
    folder = tempfile.mkdtemp(prefix="ray-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    cleanup.callback(_kill_descendants)
    # As with `mp`, ranks may outnumber the cores.
    cpus = request.ranks * (request.threads or 1)
    if request.replicas:
        cpus = max(cpus * request.replicas.count, os.cpu_count() or 1)
    start_node(cpus, folder, **_LOGGING)


def _kill_descendants() -> None:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(psutil.Process().children(), _KILL_SECONDS)


def _receive_leases(
    parent: int, connection: socket.socket, arrivals: queue.SimpleQueue[int]
) -> None:
    """Returns when the parent is gone. A fork of it would keep the socket open after its death."""
    readable = select.poll()  # `select` takes no descriptor above 1023, as a busy front has them.
    readable.register(connection, select.POLLIN)
    while os.getppid() == parent:
        if readable.poll(1000):
            _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
            if not descriptors:
                return
            os.set_inheritable(descriptors[0], False)
            arrivals.put(descriptors[0])


def _clean_up(serving: dict[Lease, threading.Thread], cleanup: contextlib.ExitStack) -> NoReturn:
    try:
        for lease in serving:
            lease.end()
        # If the cluster does not answer, it clears up by itself once it misses its driver.
        deadline = time.monotonic() + _RELEASE_SECONDS
        for thread in serving.values():
            thread.join(deadline - time.monotonic())
        cleanup.close()
    finally:
        os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
