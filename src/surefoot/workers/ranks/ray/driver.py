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
from typing import NoReturn

import psutil

from surefoot.core.errors import ConfigError
from surefoot.system.channel import Channel, Failure, forward_log
from surefoot.system.children import ignore_shutdown_signals
from surefoot.workers.ranks.ray.messages import Order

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
    "RAY_worker_niceness": "0",  # At its default, 15, any busy process would starve the ranks.
    "RAY_memory_monitor_refresh_ms": "0",  # It would kill a rank for a machine that is nearly full.
}
_CONNECT_SECONDS = 10
_CLEANUP_SECONDS = 10


def main(parent: int, socket_fd: int) -> NoReturn:
    ignore_shutdown_signals()
    channel = Channel(socket.socket(fileno=socket_fd), Order)
    forward_log(channel.send, logging.WARNING)
    order: Order = channel.receive()
    cleanup = contextlib.ExitStack()
    watcher = threading.Thread(target=_outlive, args=(parent, channel.socket, cleanup))
    watcher.start()
    try:
        _join(order, cleanup)
        from surefoot.workers.ranks.ray.placement import place

        # Our own cluster goes as a whole, which is quicker than to leave it in order.
        reservations = cleanup if order.address else contextlib.ExitStack()
        channel.send(place(order, reservations))
    except Exception as error:
        channel.send(Failure.of(error))
    watcher.join()
    raise AssertionError("The watcher ends the process.")


def _join(order: Order, cleanup: contextlib.ExitStack) -> None:
    os.environ.update(QUIET)
    if order.address is None:
        os.environ.update(_LOCAL, RAY_AUTH_TOKEN=secrets.token_hex(32))
    else:
        _check_reachable(order.address)
    import ray

    address = order.address or _start_cluster(order, cleanup)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError as error:
        raise ConfigError(
            f"This machine must be a node of the Ray cluster at {address}, since it runs rank 0. "
            f"Join it with `ray start`. Ray says: {error}"
        ) from None
    ignore_shutdown_signals()  # Ray has put in a handler of its own.


def _check_reachable(address: str) -> None:
    """Ray would try for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        raise ConfigError(f"RAY_ADDRESS must be HOST:PORT, auto or local, not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ConfigError(f"No Ray cluster answers at RAY_ADDRESS, {address}: {error}.") from None


def _start_cluster(order: Order, cleanup: contextlib.ExitStack) -> str:
    from surefoot.workers.ranks.ray.node import QuietNode

    # Not under TMPDIR, which may be too long for the paths of Ray's sockets.
    folder = tempfile.mkdtemp(prefix="ray-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    cleanup.callback(_kill_descendants)
    # As with `mp`, ranks may outnumber the cores.
    cpus = order.ranks * int(order.resources["CPU"])
    return str(QuietNode("127.0.0.1", cpus, folder).gcs_address)


def _kill_descendants() -> None:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(psutil.Process().children(), _CLEANUP_SECONDS)


def _outlive(parent: int, connection: socket.socket, cleanup: contextlib.ExitStack) -> NoReturn:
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
