"""The chat page's files, and the route that parses its Markdown."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Annotated

from msgspec import Meta
from starlette.responses import Response

from surefoot.server.http.bodies import Body
from surefoot.server.http.encoding import json_response
from surefoot.server.http.routes import Route
from surefoot.server.page.markdown import render
from surefoot.server.service import Service

MAX_MARKDOWN_LENGTH = 2**16

# The browser runs only the page's own scripts, loads nothing from elsewhere, and refuses to turn
# any string into HTML.
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_SCRIPTS = ("page", "api", "dom", "images", "markdown", "reply", "storage")

# The parser is pure Python. More threads would only take the GIL from the event loop more often.
_PARSER_THREAD = ThreadPoolExecutor(1, "surefoot-markdown")


class MarkdownBody(Body, kw_only=True):
    text: Annotated[str, Meta(max_length=MAX_MARKDOWN_LENGTH)]


async def markdown(service: Service, body: MarkdownBody) -> Response:
    rendering = await asyncio.get_running_loop().run_in_executor(_PARSER_THREAD, render, body.text)
    return json_response(rendering._asdict())


def _file(path: str, name: str, media_type: str) -> Route:
    async def send(service: Service) -> Response:
        content = files("surefoot.server.page").joinpath("static", name).read_bytes()
        return Response(content, headers=_HEADERS, media_type=media_type)

    return Route(["GET"], [path], send, public=True)


ROUTES = [
    _file("/", "index.html", "text/html"),
    _file("/page/page.css", "page.css", "text/css"),
    *(_file(f"/page/{name}.js", f"{name}.js", "text/javascript") for name in _SCRIPTS),
    Route(["POST"], ["/page/markdown"], markdown, MarkdownBody, polled=True),
]
