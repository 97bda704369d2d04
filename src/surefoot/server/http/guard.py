"""Refuses requests without an API key, or from foreign pages, before their bodies are read."""

import hmac
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from surefoot.server.http.errors import ApiError, error_response


class _Guard(ABC):
    """Anyone may use the public paths."""

    _status: int
    _message: str

    def __init__(self, app: ASGIApp, public_paths: Container[str]) -> None:
        self._app = app
        self._public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self._public_paths or self._admits(scope):
            await self._app(scope, receive, send)
        else:
            error = ApiError(self._status, self._message)
            await error_response(scope["path"], error)(scope, receive, send)

    @abstractmethod
    def _admits(self, scope: Scope) -> bool: ...


class KeyGuard(_Guard):
    _status = 401
    _message = "This server needs its API key, as `Authorization: Bearer` or `x-api-key`."

    def __init__(self, app: ASGIApp, keys: Sequence[str], public_paths: Container[str]) -> None:
        super().__init__(app, public_paths)
        self._keys = [key.encode(errors="surrogateescape") for key in keys]

    def _admits(self, scope: Scope) -> bool:
        return any(
            hmac.compare_digest(offered, key) for offered in _offered(scope) for key in self._keys
        )


class OriginGuard(_Guard):
    """CORS only hides a reply from a foreign page. Its request would still run."""

    _status = 403
    _message = "Pages of other origins may call this server only if in --allowed-origins."

    def __init__(self, app: ASGIApp, origins: Container[str], public_paths: Container[str]) -> None:
        super().__init__(app, public_paths)
        self._origins = origins

    def _admits(self, scope: Scope) -> bool:
        # The browser's own verdict holds behind a proxy too, where Host may not match Origin.
        headers = Headers(scope=scope)
        if headers.get("sec-fetch-site") not in ("cross-site", "same-site"):
            return True
        return "*" in self._origins or headers.get("origin", "") in self._origins


def _offered(scope: Scope) -> Iterator[bytes]:
    for name, value in scope["headers"]:
        if name == b"x-api-key":
            yield value
        elif name == b"authorization" and value[:7].lower() == b"bearer ":
            yield value[7:].strip()
