"""The ASGI application: every protocol's routes over one engine."""

import asyncio
import logging
import time
from urllib.parse import quote

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from surefoot.frontend.supervision.supervised import SupervisedEngine
from surefoot.server import adapters, anthropic, rl, tokenizer_info, tokens
from surefoot.server.config import ServerConfig
from surefoot.server.http.context import RequestContext, current_request
from surefoot.server.http.errors import ApiError, error_response
from surefoot.server.http.guard import check_key, check_origin
from surefoot.server.http.listener import root_path
from surefoot.server.http.routes import Match, Route, Router
from surefoot.server.http.uploads import BodyMemory, Upload
from surefoot.server.monitoring import health, metrics
from surefoot.server.monitoring.tracing import Collector, Tracer
from surefoot.server.openai import chat, completions, invocations, models, responses
from surefoot.server.openapi import document
from surefoot.server.page import routes as page
from surefoot.server.pooling import scores, vectors
from surefoot.server.service import Service
from surefoot.server.sglang import control, generate
from surefoot.server.sglang import rl as sglang_rl

logger = logging.getLogger(__name__)

_API: list[Route] = [
    route
    for module in (
        *(chat, completions, invocations, responses, models, anthropic, generate, control),
        *(adapters, tokens, tokenizer_info, health, metrics, rl, sglang_rl),
        *(vectors, scores),
    )
    for route in module.ROUTES
]
ROUTES = [*_API, document.route(_API), *page.ROUTES]

_CLIENT_LEFT = 499  # nginx's status for this. It is only logged.
_STARTS_AT_ONCE = 8


def create_app(
    engine: SupervisedEngine, config: ServerConfig, max_requests: int | None = None
) -> ASGIApp:
    """The engine stays the caller's to shut down. The application takes no lifespan events."""
    app = _Application(Service(engine, config), max_requests)
    if not config.allowed_origins:
        return app
    # Outermost, since a browser's preflight carries no key.
    return CORSMiddleware(
        app, config.allowed_origins, ["*"], allow_headers=["*"], expose_headers=["X-Request-Id"]
    )


class _Application:
    """It has no middleware, since each layer would wrap the sending of every token."""

    def __init__(self, service: Service, max_requests: int | None) -> None:
        self._service = service
        self._config = config = service.config
        self._router = Router(ROUTES)
        self._root_path = root_path(config)
        self._body_memory = BodyMemory(config.max_body_bytes)
        self._max_requests = max_requests
        self._open_requests = 0
        self._starts = asyncio.Semaphore(_STARTS_AT_ONCE)
        collector = Collector.of(config)
        self._tracer = collector and Tracer(collector, service.name)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, request = time.monotonic(), Request(scope, receive)
        context = RequestContext(request.headers)
        token = current_request.set(context)
        self._open_requests += 1
        try:
            match = self._find(scope)
            route = match.routes.get(request.method.replace("HEAD", "GET")) if match else None
            with Upload(self._body_memory) as upload:
                try:
                    response = await self._respond(request, match, route, upload)
                except ClientDisconnect:
                    response = Response(status_code=_CLIENT_LEFT)
                except Exception as error:
                    response = error_response(scope["path"], error)
                response.raw_headers.append((b"x-request-id", context.id.encode()))
                await response(scope, receive, send)

            status, seconds = response.status_code, time.monotonic() - started
            if not (route and route.polled and status == 200):
                handler = match.path if match and route else "none"
                metrics.count_request(request.method, handler, status, seconds, upload.size)
                if self._config.access_log:
                    _log(request, context.id, status, seconds)
            if self._tracer and context.streams:
                prompts = (prompt for stream in context.streams for prompt in stream.requests)
                self._tracer.record(prompts, request.headers, context.id)
        finally:
            self._open_requests -= 1
            context.streams.clear()  # The connection's keep-alive timer holds on to the context.
            current_request.reset(token)

    def _find(self, scope: Scope) -> Match | None:
        """A proxy may or may not strip the root path, so both forms are served."""
        path = scope["path"]
        if not (match := self._router.find(path)) and path.startswith(f"{self._root_path}/"):
            scope["path"] = path.removeprefix(self._root_path)
            match = self._router.find(scope["path"])
        scope["path_params"] = match.params if match else {}
        return match

    async def _respond(
        self, request: Request, match: Match | None, route: Route | None, upload: Upload
    ) -> Response:
        path = request.scope["path"]
        if not match and path == self._root_path:  # The chat page's links need the last slash.
            return RedirectResponse(f"{path}/")
        if not (match and all(each.public for each in match.routes.values())):
            check_key(request, self._config.keys_for(admin=bool(route and route.admin)))
            check_origin(request, self._config.allowed_origins)
        if not match:
            raise ApiError(404, f"There is no route {path}.")
        if not route:
            allowed = ", ".join(match.routes)
            raise ApiError(405, f"{path} takes only {allowed}.", headers={"Allow": allowed})
        # Requests that wait for a pause to end must not keep out the one that ends it.
        is_urgent = route.polled or route.admin
        if self._max_requests and self._open_requests > self._max_requests and not is_urgent:
            message = f"The server is at its limit of {self._max_requests} open requests."
            raise ApiError(503, f"{message} Try again later.", headers={"Connection": "close"})
        if not (is_urgent or route.public):
            # A burst starts a few at a time, and the loop serves streams and probes in between.
            async with self._starts:
                await asyncio.sleep(0)
        return await route.respond(self._service, request, upload)


def _log(request: Request, id: str, status: int, seconds: float) -> None:
    """The query is left out, since a careless client may put its key there."""
    # The address may come from X-Forwarded-For, so it is as much the client's text as the path.
    client = quote(request.client.host[:64], safe=":") if request.client else "-"
    path = quote(request.scope["path"][:200])
    logger.info('%s "%s %s" %d %.3f s id=%s', client, request.method, path, status, seconds, id)
