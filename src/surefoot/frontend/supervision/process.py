"""The front's handle on one engine process. No state of the child can block it for long."""

import contextlib
import selectors
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import msgspec

from surefoot.core.messages import EngineInfo, StepResult
from surefoot.frontend.supervision.crashes import CrashNote
from surefoot.frontend.supervision.protocol import Start, ToEngine, ToFront
from surefoot.system.channel import Frames, Log, frame, send_at_once
from surefoot.system.children import anonymous_file, cause_of_death, contents, spawn

CHILD = "surefoot.frontend.supervision.child"


class EngineDied(Exception):
    """Its message completes the sentence "The engine ...", as in "was killed by SIGKILL"."""


class EngineProcess(ABC):
    """The child has a socket for messages, a socket for pings, and a file for its `CrashNote`."""

    info: EngineInfo  # Set by the supervisor, once the child has loaded the model.
    pid: int | None = None  # If it is a child of the front.
    machine_lost = False  # Known after `crash_note`.

    def __init__(self, wakeup: socket.socket, log_prefix: str) -> None:
        """A byte on `wakeup` ends a wait in `receive`."""
        self.bytes_last_read = 0
        self._frames = Frames(ToFront)
        self._results_received = 0
        self._unsent = bytearray()
        self._attached = False
        self._wakeup, self._log_prefix = wakeup, log_prefix
        self._resources = contextlib.ExitStack()
        self._selector = self._resources.enter_context(selectors.DefaultSelector())
        self._watch(wakeup, self._read_wakeup)

    def send(self, messages: Iterable[ToEngine]) -> None:
        for message in messages:
            self._unsent += frame(message)
        if self._unsent and self._attached:
            with contextlib.suppress(OSError):  # If the child is dead, `receive` will say so.
                del self._unsent[: self._socket.send(self._unsent)]
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0)
            self._selector.modify(self._socket, events, self._read)

    @property
    def has_unsent(self) -> bool:
        """The socket is full. `receive` sends the rest as the child reads."""
        return bool(self._unsent)

    def ping(self) -> None:
        if self._attached:
            with contextlib.suppress(OSError):
                self._pings.send(b"?")

    def receive(self, timeout: float | None) -> list[ToFront]:
        """Waits for messages, a wake-up or the timeout. Raises `EngineDied` once none are left."""
        messages = []
        for key, events in self._selector.select(timeout):
            if events & selectors.EVENT_READ:
                messages += key.data()
        self.send([])  # The socket may have room again for what is unsent.
        return messages

    @abstractmethod
    def crash_note(self) -> CrashNote | None:
        """What the child was computing when it died or hung. None if it was between steps."""

    def close(self) -> None:
        """Has the child killed, since it holds nothing that needs saving."""
        self._resources.close()

    @abstractmethod
    def _cause_of_death(self) -> str:
        """Of a child whose socket has ended."""

    def _watch(self, source: socket.socket, read: Callable[[], list[ToFront]]) -> None:
        self._selector.register(source, selectors.EVENT_READ, read)

    def _attach(self, messages: socket.socket, pings: socket.socket, start: Start) -> None:
        self._socket, self._pings, self._attached = messages, pings, True
        for connection in (messages, pings):
            connection.setblocking(False)
            send_at_once(connection)
        self._watch(messages, self._read)
        self._unsent[:0] = frame(start)
        self.send([])

    def _read_wakeup(self) -> list[ToFront]:
        self._wakeup.recv(4096)
        return []

    def _read(self) -> list[ToFront]:
        try:
            data = self._socket.recv(1 << 18)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        if not data:
            raise EngineDied(self._cause_of_death())
        self.bytes_last_read = len(data)
        messages = []
        for message in self._frames.feed(data):
            self._results_received += isinstance(message, StepResult)
            if isinstance(message, Log):
                message.write(self._log_prefix)
            else:
                messages.append(message)
        return messages

    def _fresh_note(self, written: bytes) -> CrashNote | None:
        with contextlib.suppress(msgspec.DecodeError):
            note = next(Frames(CrashNote).feed(written), None)
            if isinstance(note, CrashNote) and note.results_sent == self._results_received:
                return note
        return None


class LocalProcess(EngineProcess):
    """Belongs to one thread, which must outlive it: Linux kills the child when the thread ends."""

    def __init__(
        self, start: Start, cwd: str, env: dict[str, str], wakeup: socket.socket, log_prefix: str
    ) -> None:
        super().__init__(wakeup, log_prefix)
        with self._resources as resources:
            self._note_file = resources.enter_context(anonymous_file())
            messages, theirs = map(resources.enter_context, socket.socketpair())
            pings, their_pings = map(resources.enter_context, socket.socketpair())
            self._attach(messages, pings, start)
            with theirs, their_pings:
                fds = theirs.fileno(), their_pings.fileno(), self._note_file.fileno()
                self._child = spawn(CHILD, fds, cwd, **env)
            self._resources = resources.pop_all()
        self.pid = self._child.pid

    def crash_note(self) -> CrashNote | None:
        return self._fresh_note(contents(self._note_file))

    def close(self) -> None:
        """Waits until the child is gone."""
        self._child.kill()
        self._child.wait()
        super().close()

    def _cause_of_death(self) -> str:
        return cause_of_death(self._child)
