"""A route is a row of a table: its paths, its typed body, and a handler of that body."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from surefoot.core.errors import InvalidRequest
from surefoot.server.http.bodies import Body, read_body
from surefoot.server.http.errors import error_response
from surefoot.server.http.exchange import EventStream, Exchange
from surefoot.server.service import Service

Answer = Response | EventStream


@dataclass(frozen=True)
class Route:
    methods: Sequence[str]
    paths: Sequence[str]
    handler: Callable[..., Awaitable[Answer]]  # Takes the service, then the body if there is one.
    body: type[Body] | None = None
    public: bool = False  # Whether it needs no API key.

    async def respond(self, service: Service, request: Request) -> Response:
        if self.body is None:
            return Exchange(partial(self.handler, service))
        try:
            body = await read_body(request, self.body, service.config.max_body_bytes)
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception as error:
            return error_response(request.scope["path"], error)
        return Exchange(partial(self._answer, service, body))

    async def _answer(self, service: Service, body: Any) -> Answer:
        service.check_model(getattr(body, "model", ""))
        try:
            return await self.handler(service, body)
        except InvalidRequest as error:
            if not (name := body.spelling().get(error.param)):
                raise
            raise InvalidRequest(re.sub(f"^{error.param}", name, str(error)), name) from None
