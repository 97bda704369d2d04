"""Refuses requests without an API key, or from foreign pages, before their bodies are read."""

import hmac
from collections.abc import Container, Iterator, Sequence

from starlette.requests import Request

from surefoot.server.http.errors import ApiError


def check_key(request: Request, keys: Sequence[str]) -> None:
    """With no `keys`, anyone is admitted."""
    if not keys:
        return
    for offered in _offered_keys(request):
        for key in keys:
            if hmac.compare_digest(offered, key.encode(errors="surrogateescape")):
                request.scope["api_key"] = offered
                return
    raise ApiError(401, "This server needs its API key, as `Authorization: Bearer` or `x-api-key`.")


def caller(request: Request) -> bytes:
    """The key that admitted the request. Empty if the server needs none."""
    return bytes(request.scope.get("api_key", b""))


def check_origin(request: Request, origins: Container[str]) -> None:
    """CORS only hides a reply from a foreign page. Its request would still run."""
    # The browser's own verdict holds behind a proxy too, where Host may not match Origin.
    foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if foreign and "*" not in origins and request.headers.get("origin", "") not in origins:
        message = "Pages of other origins may call this server only if in --allowed-origins."
        raise ApiError(403, message)


def _offered_keys(request: Request) -> Iterator[bytes]:
    for name, value in request.headers.raw:
        if name == b"x-api-key":
            yield value
        elif name == b"authorization" and value[:7].lower() == b"bearer ":
            yield value[7:].strip()
