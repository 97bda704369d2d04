"""One request's life on its connection: the reply, keep-alive comments, and early ends."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from surefoot.frontend.supervision.supervised import OutputStream
from surefoot.server.http.errors import ApiError, error_response

KEEP_ALIVE_SECONDS = 10.0
PIECE_BYTES = 2**20  # Sent at a time, since the transport copies what the client has yet to read.

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Turns off nginx's response buffering.
]


@dataclass
class EventStream:
    source: OutputStream  # Closed at the end, even if `frames` was never started.
    frames: AsyncGenerator[bytes | bytearray, None]
    failure: Callable[[ApiError], bytes]  # The frames that end a stream which cannot go on.


class Exchange(Response):
    """Runs a handler and sends its reply. If the client leaves, the handler is cancelled.

    The request's own task does all the work. A second task, asleep nearly all the time,
    listens for the disconnect and sends the keep-alive comments.
    """

    def __init__(self, handler: Callable[[], Awaitable[Response | EventStream]]) -> None:
        super().__init__()
        self.raw_headers = []  # Added to the reply's own.
        self.status_code = 499  # Until a reply begins. It is nginx's code for a client that left.
        self._handler = handler
        self._last_frame: float | None = None  # None while no keep-alive comment may be sent.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.timeout(None) as connected:  # Expires when the client leaves.
                watcher = asyncio.create_task(self._watch_client(receive, send, connected))
                try:
                    await self._reply(scope, send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            pass  # Nobody is left to answer.

    async def _reply(self, scope: Scope, send: Send) -> None:
        try:
            reply = await self._handler()
        except Exception as error:
            reply = error_response(scope["path"], error)
        if isinstance(reply, EventStream):
            with reply.source:
                await self._stream(reply, send)
        else:
            self.status_code, headers = reply.status_code, reply.raw_headers + self.raw_headers
            start = {"type": "http.response.start", "status": self.status_code, "headers": headers}
            await send(start)
            last = await _send_all_but_last(reply.body, send)
            await send({"type": "http.response.body", "body": last})

    async def _stream(self, stream: EventStream, send: Send) -> None:
        now = asyncio.get_running_loop().time
        self.status_code, headers, last = 200, _STREAM_HEADERS + self.raw_headers, b""
        async with aclosing(stream.frames) as frames:
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            self._last_frame = now()
            try:
                async for frame in frames:
                    if len(frame) > PIECE_BYTES or isinstance(frame, bytearray):
                        self._last_frame = None  # A comment must not land inside the frame.
                        frame = await _send_all_but_last(frame, send)
                    if frame:
                        await send({"type": "http.response.body", "body": frame, "more_body": True})
                        self._last_frame = now()
            except Exception as error:
                last = stream.failure(ApiError.of(error))
        self._last_frame = None
        await send({"type": "http.response.body", "body": last})

    async def _watch_client(self, receive: Receive, send: Send, connected: asyncio.Timeout) -> None:
        now = asyncio.get_running_loop().time
        while True:
            quiet_since = self._last_frame
            try:
                async with asyncio.timeout_at((quiet_since or now()) + KEEP_ALIVE_SECONDS):
                    message = await receive()
            except TimeoutError:
                if quiet_since is not None and quiet_since == self._last_frame:
                    self._last_frame = now()
                    comment = b": keep-alive\n\n"
                    await send({"type": "http.response.body", "body": comment, "more_body": True})
                continue
            if message["type"] == "http.disconnect":
                connected.reschedule(now())
                return


async def _send_all_but_last(data: bytes | bytearray | memoryview, send: Send) -> bytes:
    """Sends `data` in pieces, as fast as the client reads, but returns the last piece."""
    rest = memoryview(data)
    while len(rest) > PIECE_BYTES:
        piece, rest = bytes(rest[:PIECE_BYTES]), rest[PIECE_BYTES:]
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        await asyncio.sleep(0)
    return bytes(rest)
