"""The ASGI application: every protocol's routes over one engine."""

from typing import Any

import msgspec
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

import surefoot
from surefoot.frontend.supervision.supervised import SupervisedEngine
from surefoot.server import anthropic, health, metrics, static, tokens
from surefoot.server.config import ServerConfig
from surefoot.server.http.encoding import json_response
from surefoot.server.http.errors import ApiError, error_response
from surefoot.server.http.guard import KeyGuard, OriginGuard
from surefoot.server.http.routes import Route
from surefoot.server.openai import chat, completions, models, responses
from surefoot.server.service import Service
from surefoot.server.sglang import control, generate


def create_app(engine: SupervisedEngine, config: ServerConfig) -> ASGIApp:
    """The engine stays the caller's to shut down. The application takes no lifespan events."""
    service = Service(engine, config)

    # No framework's router: each of its layers would wrap the sending of every token.
    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        response = await _respond(service, Request(scope, receive))
        await response(scope, receive, send)

    public = {path for path in PATHS if PATHS[path].public}
    app: ASGIApp = OriginGuard(dispatch, config.allowed_origins, public)
    if config.api_keys:
        app = KeyGuard(app, config.api_keys, public)
    if config.allowed_origins:  # Outermost, since a browser's preflight carries no key.
        app = CORSMiddleware(app, config.allowed_origins, allow_methods=["*"], allow_headers=["*"])
    return app


async def _respond(service: Service, request: Request) -> Response:
    path = request.scope["path"]
    if not (route := PATHS.get(path.rstrip("/") or "/")):
        return error_response(path, ApiError(404, f"There is no route {path}."))
    if request.method.replace("HEAD", "GET") not in route.methods:
        allowed = ", ".join(route.methods)
        refusal = error_response(path, ApiError(405, f"{path} takes only {allowed}."))
        refusal.headers["Allow"] = allowed
        return refusal
    return await route.respond(service, request)


async def _openapi(service: Service) -> Response:
    """The schema of every route's body."""
    bodies = [route.body for route in ROUTES if route.body]
    references, components = msgspec.json.schema_components(
        bodies, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(bodies, references, strict=True))
    paths: dict[str, Any] = {}
    for path, route in PATHS.items():
        operation: dict[str, Any] = {
            "summary": route.handler.__doc__ or "",
            "responses": {"200": {"description": "Done"}, "4XX": {"description": "Refused"}},
        }
        if route.body:
            content = {"application/json": {"schema": schemas[route.body]}}
            operation["requestBody"] = {"required": True, "content": content}
        paths[path] = {method.lower(): operation for method in route.methods}
    return json_response(
        {
            "openapi": "3.1.0",
            "info": {"title": "Surefoot", "version": surefoot.__version__},
            "paths": paths,
            "components": {"schemas": components},
        }
    )


ROUTES: list[Route] = [
    route
    for module in (
        *(chat, completions, responses, models, anthropic, generate, control),
        *(tokens, health, metrics, static),
    )
    for route in module.ROUTES
]
ROUTES.append(Route(["GET"], ["/openapi.json"], _openapi))
PATHS = {path: route for route in ROUTES for path in route.paths}
