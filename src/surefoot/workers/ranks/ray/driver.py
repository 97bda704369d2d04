"""An engine's Ray driver: `python -m surefoot.workers.ranks.ray.driver RANK_0_PID SOCKET_FD`.

It places the followers, and clears up after them when rank 0 is gone, however that ends.
"""

import contextlib
import logging
import os
import secrets
import select
import shutil
import socket
import sys
import tempfile
import threading
from typing import Any, NoReturn

import psutil

from surefoot.core.errors import ConfigError
from surefoot.system.channel import Channel, Failure, forward_log
from surefoot.system.children import ignore_shutdown_signals
from surefoot.workers.ranks.ray.driver_messages import PlacementRequest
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
_CLEANUP_SECONDS = 10


def main(parent: int, socket_fd: int) -> NoReturn:
    ignore_shutdown_signals()
    channel = Channel(socket.socket(fileno=socket_fd), PlacementRequest)
    forward_log(channel.send, logging.WARNING)
    request: PlacementRequest = channel.receive()
    cleanup = contextlib.ExitStack()
    watcher = threading.Thread(target=_clean_up_after, args=(parent, channel.socket, cleanup))
    watcher.start()
    try:
        # The token may have come from --hf-token, which other nodes know nothing of.
        environment = {"HF_TOKEN": os.environ["HF_TOKEN"]} if "HF_TOKEN" in os.environ else {}
        os.environ.update(QUIET)
        if request.address:
            _join_cluster(request.address)
        else:
            environment["HOME"] = os.path.expanduser("~")  # The cluster gets another one.
            _start_cluster(request, cleanup)
        ignore_shutdown_signals()  # Ray has put in a handler of its own.
        from surefoot.workers.ranks.ray.placement import place

        # Our own cluster is killed as a whole, which is quicker than to release its resources.
        reservations = cleanup if request.address else contextlib.ExitStack()
        channel.send(place(request, environment, reservations))
    except Exception as error:
        channel.send(Failure.of(error))
    watcher.join()
    raise AssertionError("The watcher ends the process.")


def _join_cluster(address: str) -> None:
    _check_reachable(address)
    import ray

    try:
        ray.init(address, **_LOGGING)
    except ConnectionError as error:
        raise ConfigError(
            f"This machine must be a node of the Ray cluster at {address}, since it runs rank 0. "
            f"Join it with `ray start`. Ray says: {error}"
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
    start_node(request.ranks * int(request.resources["CPU"]), folder, **_LOGGING)


def _kill_descendants() -> None:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(psutil.Process().children(), _CLEANUP_SECONDS)


def _clean_up_after(
    parent: int, connection: socket.socket, cleanup: contextlib.ExitStack
) -> NoReturn:
    # A fork of rank 0 would keep the socket open after its death.
    while os.getppid() == parent and not select.select([connection], [], [], 1)[0]:
        pass
    # If the cluster does not answer, it clears up by itself once it misses its driver.
    clearing = threading.Thread(target=cleanup.close)
    clearing.start()
    clearing.join(_CLEANUP_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
