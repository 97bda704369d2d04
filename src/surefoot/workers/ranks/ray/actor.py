"""What Ray runs in each bundle of the placement group."""

import contextlib
import hmac
import os
import socket

import ray

from surefoot.system.channel import Failure, frame

_KEY_SECONDS = 5


class Rank:
    """Runs a follower. Rank 0 is the engine's own process, so its actor only reserves a GPU."""

    def gpus(self) -> list[str]:
        return [str(gpu) for gpu in ray.get_gpu_ids()]

    def listen(self) -> tuple[str, int]:
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        return host, self._listener.getsockname()[1]

    def follow(self, key: bytes, environment: dict[str, str]) -> None:
        os.environ.update(environment)  # Before the imports below, which read it.
        with self._listener:
            connection = accept(self._listener, key)
        try:
            # Imported late, so that the driver, which imports this module, needs no torch.
            from surefoot.workers.ranks.follower import follow
        except Exception as error:  # This node may lack a package.
            connection.sendall(frame(Failure.of(error)))
            raise
        follow(connection)


def accept(listener: socket.socket, key: bytes) -> socket.socket:
    """The first connection that begins with the key."""
    while True:
        connection, _ = listener.accept()
        connection.settimeout(_KEY_SECONDS)
        with contextlib.suppress(OSError):
            if hmac.compare_digest(connection.recv(len(key), socket.MSG_WAITALL), key):
                return connection
        connection.close()
