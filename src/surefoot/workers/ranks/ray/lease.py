"""The driver's side of a lease."""

import contextlib
import logging
import select
import socket
from collections.abc import Callable

from surefoot.system.channel import Channel, Failure, Log
from surefoot.workers.ranks.ray.driver_messages import Placement, PlacementRequest


class Lease:
    def __init__(self, socket_fd: int) -> None:
        self.channel = Channel(socket.socket(fileno=socket_fd), PlacementRequest)
        self.request: PlacementRequest = self.channel.receive()
        self.cleanup = contextlib.ExitStack()  # Runs when the lease has ended.

    def serve(self, place: Callable[["Lease"], Placement]) -> None:
        with self.channel.socket, self.cleanup:
            try:
                self.channel.send(place(self))
                self._hung_up(None)
            except Exception as error:
                self.channel.send(Failure.of(error))

    @property
    def ended(self) -> bool:
        return self._hung_up(0)

    def check(self) -> None:
        """Every wait calls this, so that nothing stays reserved for a caller that has left."""
        if self.ended:
            raise EOFError

    def end(self) -> None:
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)

    def warn(self, message: str) -> None:
        self.channel.send(Log(__name__, logging.WARNING, message))

    def _hung_up(self, timeout: float | None) -> bool:
        """The caller sends nothing after its request, so whatever can be read is the end."""
        readable = select.poll()
        try:
            readable.register(self.channel.socket, select.POLLIN)
        except ValueError:  # Another thread has just closed it.
            return True
        return bool(readable.poll(timeout))
