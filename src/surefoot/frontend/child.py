"""The engine's process: `python -m surefoot.frontend.child FRONT_PID SOCKET_FD EVIDENCE_FD`."""

import contextlib
import ctypes
import gc
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec import Struct

from surefoot.core.errors import SurefootError
from surefoot.core.messages import StepResult
from surefoot.frontend.recovery import Evidence
from surefoot.frontend.wire import (
    Frames,
    Log,
    Ping,
    Pong,
    Ready,
    Start,
    StartFailed,
    ToEngine,
    frame,
)

if TYPE_CHECKING:
    from surefoot.engine.engine import Engine

PR_SET_PDEATHSIG = 1


class Link(logging.Handler):
    """The child's end of the socket. It also carries the log, which the front's handlers write."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.progress: Callable[[], int] = time.monotonic_ns  # While loading, to answer is enough.
        self._socket = socket.socket(fileno=fd)
        self._socket.set_inheritable(False)
        self._sending = threading.Lock()
        threading.Thread(target=self._listen, name="link", daemon=True).start()

    def send(self, message: Struct) -> None:
        try:
            with self._sending:
                self._socket.sendall(frame(message))
        except OSError:
            os._exit(0)  # The front is gone.

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Log(record.name, record.levelno, _encodable(self.format(record))))

    def _listen(self) -> NoReturn:
        frames = Frames(ToEngine)
        try:
            with contextlib.suppress(OSError):
                while data := self._socket.recv(1 << 16):
                    for message in frames.feed(data):
                        if isinstance(message, Ping):
                            self.send(Pong(self.progress()))
                        else:
                            self.inbox.put(message)
        except BaseException:
            _crash()
        os._exit(0)


def main(front: int, socket_fd: int, evidence_fd: int) -> None:
    _live_as_long_as(front)
    link = Link(socket_fd)
    start: Start = link.inbox.get()
    logger = logging.getLogger("surefoot")
    logger.setLevel(start.log_level)
    logger.addHandler(link)
    logger.propagate = False

    gc.disable()  # Imports and loading make little garbage, but many objects to search for it.
    try:
        from surefoot.engine.engine import Engine

        engine = Engine(start.config)
    except Exception as error:
        if not isinstance(error, SurefootError | MemoryError):
            traceback.print_exc()
        link.send(StartFailed(type(error).__name__, _encodable(str(error))))
        return
    link.send(engine.info)
    engine.handle(link.inbox.get())  # The vocabulary.
    engine.prepare_grammars()
    gc.collect()
    gc.freeze()
    gc.enable()
    link.progress = engine.progress
    link.send(Ready())
    _serve(engine, link, evidence_fd)


def _live_as_long_as(front: int) -> None:
    # A service manager signals every process at once, but the front needs us while it drains.
    # SIGTTOU would stop a progress bar, since our process group is not the terminal's.
    for ignored in (signal.SIGINT, signal.SIGTERM, signal.SIGTTOU):
        signal.signal(ignored, signal.SIG_IGN)
    # The socket's end tells of the front's death too, but only a process that can still run.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != front:
        os._exit(0)


def _serve(engine: "Engine", link: Link, evidence_fd: int) -> NoReturn:
    evidence = Evidence(0, [], [])

    def announce(attempted: Iterable[tuple[int, int]]) -> None:
        # Into a file, which the front reads only after a crash: a message would wake it each step.
        evidence.completed, evidence.attempted = evidence.attempted, list(attempted)
        os.pwrite(evidence_fd, frame(evidence), 0)

    while True:
        if not engine.busy:
            engine.handle(link.inbox.get())
        while not link.inbox.empty():
            engine.handle(link.inbox.get())
        link.send(engine.step(announce) if engine.busy else StepResult([], engine.load()))
        evidence.step += 1


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _crash() -> NoReturn:
    traceback.print_exc()
    os._exit(1)  # A normal exit would wait for the engine's threads.


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except BaseException:
        _crash()
    os._exit(1)
