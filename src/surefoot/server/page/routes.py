"""The chat page's own files."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from starlette.responses import Response

from surefoot.server.http.routes import Route
from surefoot.server.service import Service

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def _file(name: str, media_type: str) -> Callable[[Service], Awaitable[Response]]:
    async def send(service: Service) -> Response:
        """A file of the chat page."""
        content = files("surefoot.server.page").joinpath("static", name).read_bytes()
        return Response(content, headers=_HEADERS, media_type=media_type)

    return send


ROUTES = [
    Route(["GET"], ["/"], _file("index.html", "text/html"), public=True),
    Route(["GET"], ["/page/page.js"], _file("page.js", "text/javascript"), public=True),
    Route(["GET"], ["/page/page.css"], _file("page.css", "text/css"), public=True),
]
