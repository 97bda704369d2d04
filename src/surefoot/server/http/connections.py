"""Accepts connections, within limits on their number, their headers and their idle time.

Uvicorn has none of these limits, and it learns of a TLS connection only after the handshake.
"""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
import time
from functools import partial
from http import HTTPStatus
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from surefoot.server.http.encoding import encode
from surefoot.server.http.errors import ApiError, openai_error

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 16384
MAX_HEADER_BYTES = 2**16  # With the request line.
MAX_HEADERS = 256
MAX_PARTIAL_HEADERS = 1024  # Connections whose headers have begun to arrive, but not ended.
UNREAD_SECONDS = 300.0  # How long a client may read nothing of what waits for it.

_RESERVED_FILES = 256  # Descriptors that connections never get, so that the engine can restart.
_ACCEPT_BATCH = 64
_LINGER_SECONDS = 2.0


def connection_limit() -> int:
    """Raises the soft limit on open files as needed, and returns how many connections fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + _RESERVED_FILES
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return MAX_CONNECTIONS
    with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it reports.
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        soft = allowed
    return max(soft - _RESERVED_FILES, soft // 4)


class Connections:
    """When all `limit` are taken, a new connection replaces the one that has been idle longest."""

    def __init__(
        self, limit: int, config: uvicorn.Config, state: ServerState, tls: ssl.SSLContext | None
    ) -> None:
        self.open: set[Connection] = set()
        self.idle: dict[Connection, float] = {}  # Since when each has had no request. Oldest first.
        self.partial_headers: dict[Connection, None] = {}  # Oldest first.
        self._limit = limit
        self._tls = tls
        self._new_connection = partial(Connection, self, config=config, server_state=state)
        self._handshakes: set[asyncio.Task[None]] = set()

    def accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPT_BATCH):
            # An aborted connection keeps its descriptor until a later turn of the event loop.
            if len(self.open) >= self._limit + _ACCEPT_BATCH:
                return
            try:
                client, _ = listener.accept()
            except OSError:
                return
            if len(self.open) >= self._limit:
                if not self.idle:
                    client.close()
                    continue
                next(iter(self.idle)).abort()
            connection = self._new_connection(client)
            self.open.add(connection)
            self.idle[connection] = time.monotonic()
            task = asyncio.create_task(self._handshake(connection, client))
            self._handshakes.add(task)
            task.add_done_callback(self._handshakes.discard)

    async def _handshake(self, connection: "Connection", client: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            await loop.connect_accepted_socket(lambda: connection, client, ssl=self._tls)
        except OSError:
            self.forget(connection)

    def forget(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self.idle.pop(connection, None)
        self.partial_headers.pop(connection, None)

    def close_stalled(self, idle_seconds: float) -> None:
        """Uvicorn's own timer starts only after a reply, and the next byte stops it for good."""
        now = time.monotonic()
        for connection in list(self.open):
            unread = connection.unread_seconds(now)
            if unread is None:
                stalled = now - self.idle.get(connection, now) > idle_seconds
            else:
                stalled = unread > UNREAD_SECONDS
            if stalled:
                connection.abort()


class _StopParsing(Exception):
    """Raised in a callback, to make the parser give up."""


class Connection(HttpToolsProtocol):
    def __init__(self, connections: Connections, client: socket.socket, **options: Any) -> None:
        super().__init__(app_state={}, **options)
        self._connections = connections
        self._socket = client
        self._header_bytes = 0  # Received since the parser last finished headers or some body.
        self._discarding = False  # Whether all further input is thrown away.
        self._unsent = (0, 0.0)  # The bytes in the write buffer, and since when.

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        # The parser collects a header before it reports it, so bytes are counted on their way in.
        while data and not self._discarding:
            room = MAX_HEADER_BYTES - self._header_bytes
            if not room:
                return self._refuse_headers(f"{MAX_HEADER_BYTES} bytes")
            piece, data = data[:room], data[room:]
            self._header_bytes += len(piece)
            self._parse(piece)
        waiting = self._connections.partial_headers
        if self._header_bytes and not self._discarding:
            waiting[self] = None
            if len(waiting) > MAX_PARTIAL_HEADERS:
                next(iter(waiting)).abort()
        else:
            waiting.pop(self, None)

    def _parse(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client offers HTTP/2 with each request, and the parser skips the body of such
            # a request. So it is parsed again without the offer.
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            if method == b"CONNECT":
                return self._refuse(ApiError(400, "This server is not a proxy."))
            head = [b"%b %b HTTP/%b" % (method, self.url, version)]
            head += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self._parse(b"\r\n".join([*head, b"", data[upgrade.args[0] :]]))
        except httptools.HttpParserError:
            if not self._discarding:
                self._refuse(ApiError(400, "The request is not valid HTTP/1.1."))

    def on_message_begin(self) -> None:
        if self._is_answering():
            # Uvicorn would queue pipelined requests without bound. HTTP lets a server close the
            # connection instead, after the first reply, and the client then sends the rest again.
            self.cycle.keep_alive = False
            self._discarding = True
            raise _StopParsing
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == MAX_HEADERS:
            self._refuse_headers(f"{MAX_HEADERS} lines")
            raise _StopParsing
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._header_bytes = 0
            self._connections.idle.pop(self, None)

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._header_bytes = 0
            super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self in self._connections.open:
            self._connections.idle[self] = time.monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.forget(self)
        super().connection_lost(exc)

    def abort(self) -> None:
        self._connections.idle.pop(self, None)
        self._connections.partial_headers.pop(self, None)
        if self.transport:
            self.transport.abort()
        else:  # Still in its handshake, which this ends.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def unread_seconds(self, now: float) -> float | None:
        """How long the client has taken nothing of its reply. None if nothing waits for it."""
        size = self.transport.get_write_buffer_size() if self.transport else 0
        if size != self._unsent[0]:
            self._unsent = size, now
        return now - self._unsent[1] if size else None

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _refuse_headers(self, limit: str) -> None:
        self._refuse(ApiError(431, f"The request's headers are over the limit of {limit}."))

    def _refuse(self, error: ApiError) -> None:
        logger.info("%s: %s", self.client[0] if self.client else "-", error.message)
        self._discarding = True
        if self._is_answering() or self.transport.is_closing():  # No second reply can be sent.
            return self.abort()
        body = encode(openai_error(error))
        head = (
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        # To close while the client still sends would reset the connection, and lose the reply.
        self.loop.call_later(_LINGER_SECONDS, self.transport.close)
