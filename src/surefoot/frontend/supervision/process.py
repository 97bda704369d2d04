"""The front's handle on one engine process. Nothing here blocks, whatever state the child is in."""

import contextlib
import logging
import os
import selectors
import socket
import sys
import tempfile
from collections.abc import Iterable
from typing import IO

import msgspec

from surefoot.core.config import EngineConfig
from surefoot.core.messages import EngineInfo, StepResult
from surefoot.frontend.supervision.crashes import CrashNote
from surefoot.frontend.supervision.protocol import Start, ToEngine, ToFront
from surefoot.frontend.supervision.share import Share
from surefoot.system.channel import Frames, Log, frame
from surefoot.system.children import cause_of_death, spawn
from surefoot.workers.ranks.ray.executor import joined_cluster


class EngineDied(Exception):
    """Its message completes the sentence "The engine ...", as in "was killed by SIGKILL"."""


class EngineProcess:
    """Belongs to one thread, which must outlive it: Linux kills the child when the thread ends.

    The child inherits a socket for messages, a socket for pings, and a file for its `CrashNote`.
    """

    info: EngineInfo  # Set by the supervisor, once the child has loaded the model.

    def __init__(self, config: EngineConfig, cwd: str, wakeup: socket.socket, replica: int) -> None:
        """A byte on `wakeup` ends a wait in `receive`."""
        self._frames = Frames(ToFront)
        self._results_received = 0
        self.bytes_last_read = 0
        self._unsent = bytearray()
        self._wakeup = wakeup
        share = Share(config.data_parallel_size, replica)
        self._log_prefix = f"Replica {replica}: " if share.replicas > 1 else ""
        env = {"RAY_ADDRESS": cluster} if (cluster := joined_cluster()) else {}
        with contextlib.ExitStack() as resources:
            self._note_file = resources.enter_context(_anonymous_file())
            self._socket, theirs = socket.socketpair()
            resources.enter_context(self._socket).setblocking(False)
            resources.enter_context(theirs)
            self._pings, their_pings = socket.socketpair()
            resources.enter_context(self._pings).setblocking(False)
            resources.enter_context(their_pings)
            self._selector = resources.enter_context(selectors.DefaultSelector())
            self._selector.register(wakeup, selectors.EVENT_READ)
            self._selector.register(self._socket, selectors.EVENT_READ)
            self.send([Start(config, logging.getLogger("surefoot").getEffectiveLevel(), share)])
            with theirs, their_pings:
                fds = theirs.fileno(), their_pings.fileno(), self._note_file.fileno()
                self._child = spawn("surefoot.frontend.supervision.child", fds, cwd, **env)
            self._resources = resources.pop_all()
        self.pid = self._child.pid

    def send(self, messages: Iterable[ToEngine]) -> None:
        for message in messages:
            self._unsent += frame(message)
        if self._unsent:
            # If the child is dead, `receive` will say so.
            with contextlib.suppress(BlockingIOError, ConnectionError):
                del self._unsent[: self._socket.send(self._unsent)]
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0)
            self._selector.modify(self._socket, events)

    def ping(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            self._pings.send(b"?")

    def receive(self, timeout: float | None) -> list[ToFront]:
        """Waits for messages, a wake-up or the timeout. Raises `EngineDied` once none are left."""
        messages = []
        for key, events in self._selector.select(timeout):
            if key.fileobj is self._wakeup:
                self._wakeup.recv(4096)
            elif events & selectors.EVENT_READ:
                messages = self._read()
        self.send([])  # The socket may have room again for what is unsent.
        return messages

    def _read(self) -> list[ToFront]:
        try:
            data = self._socket.recv(1 << 16)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EngineDied(cause_of_death(self._child))
        self.bytes_last_read = len(data)
        messages = []
        for message in self._frames.feed(data):
            self._results_received += isinstance(message, StepResult)
            if isinstance(message, Log):
                message.write(self._log_prefix)
            else:
                messages.append(message)
        return messages

    def crash_note(self) -> CrashNote | None:
        """What the child was computing when it died. None if it was between steps."""
        fd = self._note_file.fileno()
        with contextlib.suppress(msgspec.DecodeError):
            note = next(Frames(CrashNote).feed(os.pread(fd, os.fstat(fd).st_size, 0)), None)
            if isinstance(note, CrashNote) and note.results_sent == self._results_received:
                return note
        return None

    def close(self) -> None:
        """Kills the child, which holds nothing that needs saving, and waits until it is gone."""
        self._child.kill()
        self._child.wait()
        self._resources.close()


def _anonymous_file() -> IO[bytes]:
    if sys.platform == "linux":  # Needs no writable folder, which a container may lack.
        return open(os.memfd_create("surefoot-crash-note"), "r+b")
    return tempfile.TemporaryFile()
