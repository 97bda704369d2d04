"""A route is a row of a table: its paths, its typed body, and a handler of that body."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from surefoot.core.errors import InvalidRequest
from surefoot.server.http.bodies import Body
from surefoot.server.http.exchange import EventStream, Exchange
from surefoot.server.http.uploads import Upload
from surefoot.server.service import Service

Answer = Response | EventStream


@dataclass(frozen=True)
class Route:
    methods: Sequence[str]
    paths: Sequence[str]  # Each may hold one `{name}`, which matches slashes too.
    handler: Callable[..., Awaitable[Answer]]  # Takes the service, then the body if there is one.
    body: type[Body] | None = None
    public: bool = False  # Whether it needs no API key.
    admin: bool = False  # Whether it changes the model, and so needs an admin key if there are any.
    needs_body: bool = True  # If not, a request without one gets the body's defaults.
    with_request: bool = False  # Whether the handler takes the HTTP request, as its last argument.
    polled: bool = False  # Called often: served even by a full server, and logged only on errors.

    async def respond(self, service: Service, request: Request, upload: Upload) -> Response:
        rest = [request] if self.with_request else []
        if self.body is None:
            return Exchange(partial(self.handler, service, *rest))
        headers = request.headers
        is_empty = headers.get("content-length", "0") == "0" and "transfer-encoding" not in headers
        if is_empty and not self.needs_body:
            body = self.body()
        else:
            body = await upload.read(request, self.body)
        return Exchange(partial(self._answer, service, body, *rest))

    async def _answer(self, service: Service, body: Any, *rest: Request) -> Answer:
        service = service.for_model(getattr(body, "model", ""), body.adapter_name())
        try:
            return await self.handler(service, body, *rest)
        except InvalidRequest as error:
            if not (name := body.spelling().get(error.param)):
                raise
            raise InvalidRequest(re.sub(f"^{error.param}", name, str(error)), name) from None


@dataclass(frozen=True)
class Match:
    path: str  # As its routes spell it.
    routes: dict[str, Route]  # By method.
    params: dict[str, str]


class Router:
    def __init__(self, routes: Iterable[Route]) -> None:
        self._routes: dict[str, dict[str, Route]] = {}
        for route in routes:
            for path in route.paths:
                self._routes.setdefault(path, {}).update(dict.fromkeys(route.methods, route))
        # Longest first, so that /a/{id}/b is tried before /a/{id}.
        self._patterns = {
            path: re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>.+)", path))
            for path in sorted(self._routes, key=len, reverse=True)
            if "{" in path
        }

    def find(self, path: str) -> Match | None:
        path = path.rstrip("/") or "/"
        if path in self._routes and path not in self._patterns:
            return Match(path, self._routes[path], {})
        for template, pattern in self._patterns.items():
            if found := pattern.fullmatch(path):
                return Match(template, self._routes[template], found.groupdict())
        return None
