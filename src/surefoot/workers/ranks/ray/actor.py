"""What Ray runs in each bundle of the placement group."""

import contextlib
import hmac
import os
import socket
import threading
from typing import NoReturn

import ray

from surefoot.backends.cpu.threads import default_threads
from surefoot.system.channel import Channel, Failure, break_when_cut_off, frame
from surefoot.system.children import anonymous_file, cause_of_death, contents, spawn
from surefoot.system.ray_context import ray_context
from surefoot.workers.ranks.executor import RankLocation
from surefoot.workers.ranks.ray.driver_messages import Replicas, Report

_KEY_SECONDS = 5


class Rank:
    """Follows, or leads a replica. If the caller is rank 0, its actor only holds its resources."""

    def gpus(self) -> tuple[str, ...]:
        return ray_context().gpus

    def cores(self) -> int:
        """Of the whole node. Ray's CPUs count hyperthreads too."""
        return default_threads()

    def listen(self) -> tuple[RankLocation, int]:
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        return RankLocation(host, ray_context().gpu(0)), self._listener.getsockname()[1]

    def follow(self, key: bytes, environment: dict[str, str], timeout: float) -> None:
        os.environ.update(environment)  # Before the imports below, which read it.
        with self._listener:
            connection = accept(self._listener, key)
        break_when_cut_off(connection, timeout)
        try:
            # Imported late, so that the driver, which imports this module, needs no torch.
            from surefoot.workers.ranks.follower import follow
        except Exception as error:  # This node may lack a package.
            connection.sendall(frame(Failure.of(error)))
            raise
        follow(connection)

    def lead(
        self, key: bytes, environment: dict[str, str], timeout: float, replicas: Replicas
    ) -> NoReturn:
        """Runs the engine's process on the front's connections, for as long as the front is there.

        The first connection, the lifeline, stays idle, so that it breaks only if a machine is lost.
        """
        with self._listener:
            lifeline, messages, pings = (accept(self._listener, key) for _ in range(3))
        break_when_cut_off(lifeline, timeout)
        note = anonymous_file()
        cwd = replicas.cwd if os.path.isdir(replicas.cwd) else None
        fds = messages.fileno(), pings.fileno(), note.fileno()
        reports = Channel(lifeline, None)

        def report(death: str | None) -> None:
            reports.send(Report(death, contents(note)))

        try:
            engine = spawn(replicas.module, fds, cwd, **environment, **ray_context().environment())
        except OSError as error:
            report(f"could not be started ({error})")
            os._exit(1)

        def await_death() -> None:
            engine.wait()
            report(cause_of_death(engine))
            with contextlib.suppress(OSError):
                messages.shutdown(socket.SHUT_WR)  # To close it might drop its last messages.

        threading.Thread(target=await_death).start()
        with contextlib.suppress(OSError):
            while lifeline.recv(1):
                report(None)
        engine.kill()
        engine.wait()
        os._exit(0)


def accept(listener: socket.socket, key: bytes) -> socket.socket:
    """The first connection that begins with the key."""
    while True:
        connection, _ = listener.accept()
        connection.settimeout(_KEY_SECONDS)
        with contextlib.suppress(OSError):
            if hmac.compare_digest(connection.recv(len(key), socket.MSG_WAITALL), key):
                connection.settimeout(None)
                return connection
        connection.close()
