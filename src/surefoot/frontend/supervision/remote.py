"""The front's handle on an engine process that Ray has placed, perhaps on another machine."""

import contextlib
import socket
import time
from collections.abc import Callable

from surefoot.frontend.supervision.crashes import CrashNote
from surefoot.frontend.supervision.process import EngineDied, EngineProcess
from surefoot.frontend.supervision.protocol import Pong, Start, ToFront
from surefoot.system.channel import Channel, Frames, Log, break_when_cut_off
from surefoot.workers.ranks.ray.client import Driver, connect, hang_up
from surefoot.workers.ranks.ray.driver_messages import (
    FromDriver,
    Placement,
    PlacementRequest,
    Report,
)

_REPORT_SECONDS = 1


class RemoteProcess(EngineProcess):
    """The process is the child of an actor. It has the same sockets as a local one, over TCP.

    A third connection, the lifeline, goes to the actor. That reports the child's death on it, and
    kills the child when it closes or breaks.
    """

    def __init__(
        self,
        driver: Driver,
        request: PlacementRequest,
        start: Callable[[Placement], Start],
        wakeup: socket.socket,
        log_prefix: str,
    ) -> None:
        """Returns at once. `receive` connects when the process has been placed."""
        self._lease = Channel(driver.lease(request), FromDriver)
        super().__init__(wakeup, log_prefix)
        self._resources.callback(hang_up, self._lease.socket)
        self._watch(self._lease.socket, self._read_lease)
        self._driver, self._start, self._timeout = driver, start, request.timeout
        self._host: str | None = None
        self._reports = Frames(Report)
        self._report: Report | None = None

    def receive(self, timeout: float | None) -> list[ToFront]:
        messages = super().receive(timeout)
        # Nobody answers pings yet, and the driver limits its own waits.
        return messages if self._host else [*messages, Pong(time.monotonic_ns())]

    def crash_note(self) -> CrashNote | None:
        """If the node is lost, the note is empty, and so blames no request."""
        if not self._report:  # It has hung, or else nothing will answer.
            with contextlib.suppress(OSError):
                self._lifeline.send(b"?")
            self._await_report()
        self.machine_lost = not self._report
        return self._fresh_note(self._report.note) if self._report else CrashNote()

    def _read_lease(self) -> list[ToFront]:
        try:
            messages = self._lease.read()
        except EOFError:
            raise EngineDied(f"has lost its Ray driver, which {self._driver.death()}") from None
        for message in messages:
            if isinstance(message, Log):
                message.write(self._log_prefix)
            elif isinstance(message, Placement):
                self._connect(message)
            else:
                return [message]
        return []

    def _connect(self, placed: Placement) -> None:
        self._lifeline, messages, pings = (
            self._resources.enter_context(connect(placed, 0)) for _ in range(3)
        )
        self._resources.callback(hang_up, self._lifeline)
        break_when_cut_off(self._lifeline, self._timeout)
        self._lifeline.settimeout(_REPORT_SECONDS)
        self._watch(self._lifeline, self._read_lifeline)
        self._host = placed.locations[0].host
        self._attach(messages, pings, self._start(placed))

    def _read_lifeline(self) -> list[ToFront]:
        try:
            data = self._lifeline.recv(1 << 16)
        except ConnectionError:
            data = b""
        except OSError:
            raise EngineDied(f"on {self._host} has been cut off") from None
        if not data:
            raise EngineDied(self._death())
        self._report = next(self._reports.feed(data), self._report)
        return []

    def _await_report(self) -> None:
        with contextlib.suppress(EngineDied):
            while not self._report:
                self._read_lifeline()

    def _cause_of_death(self) -> str:
        self._await_report()  # It was sent before the child's socket was closed.
        return self._death()

    def _death(self) -> str:
        death = self._report and self._report.death
        return f"on {self._host} {death or 'has been lost, with its node or its actor'}"
