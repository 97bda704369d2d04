"""The ASGI application: every protocol's routes over one engine."""

from typing import Any

import msgspec
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

import surefoot
from surefoot.frontend.async_engine import AsyncLLMEngine
from surefoot.server import anthropic, health, metrics, static, tokens
from surefoot.server.config import ServerConfig
from surefoot.server.errors import error_response
from surefoot.server.guard import KeyGuard
from surefoot.server.openai import chat, completions, models, responses
from surefoot.server.service import Service
from surefoot.server.sglang import control, generate

ROUTES = [
    route
    for module in (
        *(chat, completions, responses, models, anthropic, generate, control),
        *(tokens, health, metrics, static),
    )
    for route in module.ROUTES
]


def create_app(engine: AsyncLLMEngine, config: ServerConfig) -> FastAPI:
    """The engine stays the caller's to shut down. The application needs no lifespan events."""
    service = Service(engine, config)
    # FastAPI's documentation pages load outside assets, so only the schema itself is served.
    app = _Application(title="Surefoot", docs_url=None, redoc_url=None)
    for route in ROUTES:
        for path in route.paths:
            app.add_route(path, route.endpoint(service), list(route.methods))
    app.add_exception_handler(HTTPException, _no_such_route)
    if config.api_keys:
        public_paths = {path for route in ROUTES if route.public for path in route.paths}
        app.add_middleware(KeyGuard, keys=config.api_keys, public_paths=public_paths)
    if config.allowed_origins:  # Added last, so outermost: a browser's preflight carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
        )
    return app


async def _no_such_route(request: Request, error: Exception) -> Response:
    return error_response(request.scope["path"], error)


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Described from the table of routes, since FastAPI does not see the bodies' types."""
        bodies = [route.body for route in ROUTES if route.body]
        references, components = msgspec.json.schema_components(
            bodies, ref_template="#/components/schemas/{name}"
        )
        schemas = dict(zip(bodies, references, strict=True))
        paths: dict[str, Any] = {}
        for route in ROUTES:
            operation: dict[str, Any] = {
                "summary": route.handler.__doc__ or "",
                "responses": {"200": {"description": "Done"}, "4XX": {"description": "Refused"}},
            }
            if route.body:
                content = {"application/json": {"schema": schemas[route.body]}}
                operation["requestBody"] = {"required": True, "content": content}
            for path in route.paths:
                paths[path] = {method.lower(): operation for method in route.methods}
        return {
            "openapi": "3.1.0",
            "info": {"title": self.title, "version": surefoot.__version__},
            "paths": paths,
            "components": {"schemas": components},
        }
