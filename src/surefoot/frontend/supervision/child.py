"""The engine's process. It runs as a module, with arguments FRONT_PID SOCKET_FD EVIDENCE_FD."""

import gc
import os
import queue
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
from surefoot.frontend.supervision.protocol import Ping, Pong, Ready, Start, ToEngine
from surefoot.frontend.supervision.recovery import CrashNote
from surefoot.system.channel import Channel, Failure, forward_log, frame
from surefoot.system.children import live_as_long_as

if TYPE_CHECKING:
    from surefoot.engine.engine import Engine


class Link:
    """The child's end of the socket. The process ends when the front is gone."""

    def __init__(self, fd: int) -> None:
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.progress: Callable[[], int] = time.monotonic_ns  # While loading, to answer is enough.
        self._channel = Channel(socket.socket(fileno=fd), ToEngine)
        threading.Thread(target=self._listen, name="link", daemon=True).start()

    def send(self, message: Struct) -> None:
        if not self._channel.send(message):
            os._exit(0)

    def give_up(self, error: Exception) -> NoReturn:
        self.send(Failure.of(error))
        os._exit(1)

    def _listen(self) -> NoReturn:
        try:
            while True:
                if isinstance(message := self._channel.receive(), Ping):
                    self.send(Pong(self.progress()))
                else:
                    self.inbox.put(message)
        except EOFError:
            os._exit(0)
        except BaseException:
            _crash()


def main(front: int, socket_fd: int, evidence_fd: int) -> NoReturn:
    live_as_long_as(front)
    link = Link(socket_fd)
    start: Start = link.inbox.get()
    forward_log(link.send, start.log_level)

    gc.disable()  # Imports and loading make little garbage, but many objects to search for it.
    try:
        from surefoot.engine.engine import Engine
        from surefoot.workers.start import open_worker

        engine = Engine(start.config, open_worker(start.config, on_loss=link.give_up))
    except Exception as error:
        if not isinstance(error, SurefootError | MemoryError):
            traceback.print_exc()
        link.give_up(error)
    link.send(engine.info)
    engine.handle(link.inbox.get())  # The vocabulary.
    engine.prepare_grammars()
    gc.collect()
    gc.freeze()
    gc.enable()
    link.progress = engine.progress
    link.send(Ready())
    _serve(engine, link, evidence_fd)


def _serve(engine: "Engine", link: Link, evidence_fd: int) -> NoReturn:
    evidence = CrashNote(0, [], [])

    def announce(attempted: Iterable[tuple[int, int]]) -> None:
        # Into a file, which the front reads only after a crash: a message would wake it each step.
        evidence.note(attempted)
        os.pwrite(evidence_fd, frame(evidence), 0)

    while True:
        if not engine.busy:
            engine.handle(link.inbox.get())
        while not link.inbox.empty():
            engine.handle(link.inbox.get())
        link.send(engine.step(announce) if engine.busy else StepResult([], engine.load()))
        evidence.step += 1


def _crash() -> NoReturn:
    traceback.print_exc()
    os._exit(1)  # A normal exit would wait for the engine's threads.


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except BaseException:
        _crash()
