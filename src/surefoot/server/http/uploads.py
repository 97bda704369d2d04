"""Receives requests' bodies and decompresses them, within limits on each body and on their sum."""

import asyncio
import sys
import zlib
from collections.abc import AsyncIterator, Callable
from typing import Any, Self

from starlette.requests import Request

from surefoot.core.errors import InvalidRequest
from surefoot.server.http.bodies import B, parse_body
from surefoot.server.http.errors import ApiError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# An upload has this long, and more for what it has sent, so a trickle cannot hold its memory.
UPLOAD_SECONDS = 60.0
UPLOAD_BYTES_PER_SECOND = 2**16

# The sums over all requests. Each grows with --max-body-bytes, if that is above its default.
MAX_UNPARSED_BYTES = 2**27
MAX_OPEN_BYTES = 2**30  # A request holds what it parsed until it ends, also while it is queued.
SMALL_BODY_BYTES = 2**14  # Never refused for lack of room: the limit on connections bounds these.

_PIECE_BYTES = 2**18  # Decompressed at a time, in about a millisecond.
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "deflate": zlib.decompressobj,
    "zstd": zstd.ZstdDecompressor,
}


class BodyMemory:
    """The bytes that all requests' bodies hold."""

    def __init__(self, max_body_bytes: int) -> None:
        self.max_body_bytes = max_body_bytes
        self.receiving: dict[Upload, asyncio.Timeout] = {}
        self.unparsed = 0  # Of bodies that are arriving or being parsed.
        self.open = 0  # Of those, and of parsed bodies whose requests have not ended.

    def is_full(self) -> bool:
        max_unparsed = max(MAX_UNPARSED_BYTES, 4 * self.max_body_bytes)
        max_open = max(MAX_OPEN_BYTES, 32 * self.max_body_bytes)
        return self.unparsed > max_unparsed or self.open > max_open


class Upload:
    """One request's body. It counts towards the limits until the `with` block ends."""

    def __init__(self, memory: BodyMemory) -> None:
        self.size = 0
        self._memory = memory
        self._raw = bytearray()
        self._parsed_bytes = 0
        self._evicted = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._memory.open -= self._parsed_bytes

    async def read(self, request: Request, kind: type[B]) -> B:
        try:
            await self._receive(request)
            body = await parse_body(self._raw, kind)
        finally:
            self._drop_raw()
        self._parsed_bytes = self.size
        self._memory.open += self.size
        return body

    async def _receive(self, request: Request) -> None:
        memory, now = self._memory, asyncio.get_running_loop().time
        _check_size(int(request.headers.get("content-length", 0)), memory.max_body_bytes)
        deadline = now() + UPLOAD_SECONDS
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                memory.receiving[self] = timeout
                async for piece in _decoded(request, memory.max_body_bytes):
                    self._add(piece)
                    if self._evicted:
                        raise TimeoutError
                    timeout.reschedule(deadline + self.size / UPLOAD_BYTES_PER_SECOND)
        except TimeoutError:
            if not self._evicted:
                cause = f"The request's body came too slowly: {self.size} bytes arrived in time."
                raise ApiError(408, cause) from None
        finally:
            memory.receiving.pop(self, None)
        if self._evicted:
            raise ApiError(503, "The server has no room for another large body. Try again later.")

    def _add(self, piece: bytes) -> None:
        memory = self._memory
        self.size += len(piece)
        _check_size(self.size, memory.max_body_bytes)
        self._raw += piece
        memory.unparsed += len(piece)
        memory.open += len(piece)
        # The largest upload is refused, so that a few which stall cannot keep out all others.
        while memory.is_full() and memory.receiving:
            largest = max(memory.receiving, key=lambda upload: upload.size)
            if largest.size <= SMALL_BODY_BYTES:
                break
            largest._evict()

    def _evict(self) -> None:
        self._evicted = True
        self._drop_raw()
        if not (timeout := self._memory.receiving.pop(self)).expired():
            timeout.reschedule(0)

    def _drop_raw(self) -> None:
        self._memory.unparsed -= len(self._raw)
        self._memory.open -= len(self._raw)
        self._raw = bytearray()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"The request's body is over the limit of {limit} bytes.")


def _decoded(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    encoding = ", ".join(request.headers.getlist("content-encoding")).lower()
    if encoding in ("", "identity"):
        return request.stream()
    if encoding not in _DECOMPRESSORS:
        known = ", ".join(_DECOMPRESSORS)
        raise ApiError(415, f"Content-Encoding `{encoding}` is not supported. Use one of {known}.")
    return _decompressed(request.stream(), encoding, max_bytes)


async def _decompressed(
    chunks: AsyncIterator[bytes], encoding: str, max_bytes: int
) -> AsyncIterator[bytes]:
    decompressor, received = _DECOMPRESSORS[encoding](), 0
    async for data in chunks:
        received += len(data)
        _check_size(received, max_bytes)
        piece = b""
        while data or (piece and not decompressor.eof):
            if decompressor.eof:  # A body may hold several members.
                decompressor = _DECOMPRESSORS[encoding]()
            try:
                piece = decompressor.decompress(data, _PIECE_BYTES)
            except (zlib.error, zstd.ZstdError) as error:
                cause = f"The request's body is not valid {encoding}: {error}."
                raise InvalidRequest(cause) from None
            # zlib hands back the input that it has not reached, while zstd keeps it.
            data = decompressor.unused_data or getattr(decompressor, "unconsumed_tail", b"")
            yield piece
            await asyncio.sleep(0)
    if not decompressor.eof:
        raise InvalidRequest(f"The request's body is not valid {encoding}: it is cut short.")
