"""How our processes talk: MessagePack frames of plain data over a socket. Nothing is pickled."""

import logging
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Self

import msgspec
from msgspec import Struct

from surefoot.core import errors
from surefoot.core.errors import EngineUnavailable, SurefootError

_LENGTH = struct.Struct("<Q")
_encode = msgspec.msgpack.Encoder(enc_hook=list).encode  # A range or an array goes as a list.


class Log(Struct, tag=True):
    logger: str
    level: int
    message: str

    def write(self, prefix: str = "") -> None:
        logging.getLogger(self.logger).log(self.level, "%s%s", prefix, self.message)


class Failure(Struct, tag=True):
    """An exception that ends a process. It is the process's last message."""

    error_type: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        return cls(type(error).__name__, _encodable(str(error)))

    def error(self, ours: str, foreign: str) -> SurefootError:
        """The error to raise on this side, with a prefix to its message.

        A `SurefootError` keeps its type, and gets the prefix `ours`. Any other exception becomes
        `EngineUnavailable`, and gets `foreign`.
        """
        error_type = getattr(errors, self.error_type, None)
        if isinstance(error_type, type) and issubclass(error_type, SurefootError):
            return error_type(ours + self.message)
        return EngineUnavailable(f"{foreign}{self.error_type}: {self.message}")


def frame(message: Struct) -> bytes:
    body = _encode(message)
    return _LENGTH.pack(len(body)) + body


class Frames:
    """Cuts a stream of bytes into messages of one type."""

    def __init__(self, message_type: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            body = buffer[_LENGTH.size : end]
            del buffer[:end]
            yield self._decoder.decode(body)


class Channel:
    """One end of a blocking socket. Any thread may send, and one may receive.

    Once the other end is gone, sending does nothing, and receiving raises `EOFError`.
    """

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        connection.set_inheritable(False)
        connection.setblocking(True)
        send_at_once(connection)
        self.socket = connection
        self._frames = Frames(incoming)
        self._unread: deque[Any] = deque()
        self._sending = threading.Lock()

    def send(self, message: Struct | bytes) -> bool:
        """Takes a message or its frame. Returns whether the other end was still there."""
        data = message if isinstance(message, bytes) else frame(message)
        try:
            with self._sending:
                self.socket.sendall(data)
        except OSError:
            return False
        return True

    def receive(self) -> Any:
        while not self._unread:
            self._unread += self.read()
        return self._unread.popleft()

    def peek(self) -> Any:
        """What `receive` will return next, or None if that has not arrived. It does not wait."""
        arrivals = select.poll()
        arrivals.register(self.socket, select.POLLIN)
        while not self._unread and arrivals.poll(0):
            self._unread += self.read()
        return self._unread[0] if self._unread else None

    def read(self) -> list[Any]:
        """Waits for some bytes, and returns the messages that they complete."""
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            data = b""
        if not data:
            raise EOFError
        return list(self._frames.feed(data))


def send_at_once(connection: socket.socket) -> None:
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def break_when_cut_off(connection: socket.socket, seconds: float) -> None:
    """Makes a TCP connection fail, even an idle one, once the other machine is silent this long.

    It also fails if the other end reads nothing for as long while the buffers are full.
    """
    probes = max(2, int(seconds) - 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    settings = {"KEEPIDLE": 1, "KEEPINTVL": 1, "KEEPCNT": min(probes, 127)}
    for name, value in (settings | {"USER_TIMEOUT": min(1000 * probes, 2**31 - 1)}).items():
        if option := getattr(socket, f"TCP_{name}", None):  # Only Linux has them all.
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


def forward_log(send: Callable[[Log], object], level: int) -> None:
    """Sends this process's log records to its parent, whose handlers write them."""

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send(Log(record.name, record.levelno, _encodable(self.format(record))))

    logger = logging.getLogger("surefoot")
    logger.setLevel(level)
    logger.addHandler(Forwarder())
    logger.propagate = False


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
