"""The engine's process. It runs as a module, with arguments FRONT_PID SOCKET_FD PING_FD NOTE_FD."""

import gc
import os
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from msgspec import Struct

from surefoot.core.errors import SurefootError
from surefoot.core.messages import StepResult
from surefoot.core.orders import Order
from surefoot.frontend.supervision.crashes import CrashNote, Positions
from surefoot.frontend.supervision.protocol import Pong, Ready, Start, ToEngine
from surefoot.frontend.supervision.share import take_share
from surefoot.system.channel import Channel, Failure, forward_log, frame
from surefoot.system.children import live_as_long_as

if TYPE_CHECKING:
    from surefoot.engine.engine import Engine

# A step makes a few short-lived objects per stream. The collector should not run for those alone.
_YOUNG_OBJECTS = 20_000


class Front:
    """The connection to the front. The process ends when the front is gone."""

    def __init__(self, socket_fd: int, ping_fd: int) -> None:
        self.channel = Channel(socket.socket(fileno=socket_fd), ToEngine)
        # What a ping is answered with. Until the engine runs, any answer counts as progress.
        self.progress: Callable[[], int] = time.monotonic_ns
        os.set_inheritable(ping_fd, False)
        threading.Thread(target=self._answer_pings, args=[ping_fd], daemon=True).start()

    def send(self, message: Struct) -> None:
        if not self.channel.send(message):
            os._exit(0)

    def fail(self, error: Exception) -> NoReturn:
        self.send(Failure.of(error))
        os._exit(1)

    def _answer_pings(self, ping_fd: int) -> NoReturn:
        try:
            while os.read(ping_fd, 4096):
                self.send(Pong(self.progress()))
        except OSError:
            pass
        except BaseException:
            _crash()
        os._exit(0)


def main(front_pid: int, socket_fd: int, ping_fd: int, note_fd: int) -> NoReturn:
    live_as_long_as(front_pid)
    front = Front(socket_fd, ping_fd)
    start: Start = front.channel.receive()
    forward_log(front.send, start.log_level)

    gc.disable()  # Imports and loading create many objects to scan, and hardly any garbage.
    try:
        config = take_share(start.config, start.share)
        from surefoot.engine.engine import Engine
        from surefoot.workers.start import open_worker

        engine = Engine(config, open_worker(config, on_loss=front.fail))
    except Exception as error:
        if not isinstance(error, SurefootError | MemoryError):
            traceback.print_exc()
        front.fail(error)
    front.send(engine.info)
    engine.handle(front.channel.receive())  # The vocabulary.
    engine.prepare_grammars()
    gc.collect()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    gc.enable()
    front.progress = engine.progress
    front.send(Ready())
    try:
        _serve(engine, front, note_fd)
    except EOFError:
        raise
    except Exception as error:
        traceback.print_exc()
        front.fail(error)  # On Ray, the traceback stays on this node.


def _serve(engine: "Engine", front: Front, note_fd: int) -> NoReturn:
    """Takes all commands that have come, runs one step, sends its result, and so on."""
    note, commands = CrashNote(), select.poll()
    commands.register(front.channel.socket, select.POLLIN)

    def announce(attempted: Positions) -> None:
        # Into a file, which the front reads only after a crash: a message would wake it each step.
        note.record(attempted)
        os.pwrite(note_fd, frame(note), 0)

    while True:
        if not engine.busy:
            commands.poll()
        while commands.poll(0):
            for command in front.channel.read():
                if isinstance(command, Order):  # It may take as long as a start, and count no ops.
                    front.progress = time.monotonic_ns
                if done := engine.handle(command):
                    front.progress = engine.progress
                    front.send(done)
        front.send(engine.step(announce) if engine.busy else StepResult([], engine.load()))
        note.results_sent += 1


def _crash() -> NoReturn:
    traceback.print_exc()
    os._exit(1)  # A normal exit would wait for the engine's threads.


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except EOFError:  # The front is gone.
        os._exit(0)
    except BaseException:
        _crash()
