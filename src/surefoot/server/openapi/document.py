"""/openapi.json."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from starlette.responses import Response

import surefoot
from surefoot.server.config import ServerConfig
from surefoot.server.http.encoding import Json, json_response
from surefoot.server.http.listener import root_path
from surefoot.server.http.routes import Route
from surefoot.server.openapi.anthropic_replies import AnthropicError
from surefoot.server.openapi.openai_replies import Error
from surefoot.server.openapi.replies import REPLIES, Reply
from surefoot.server.service import Service

_STRING = {"type": "string"}
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def route(routes: Sequence[Route]) -> Route:
    """The route that describes `routes`."""

    async def describe(service: Service) -> Response:
        return json_response(_document(routes, service.config))

    return Route(["GET"], ["/openapi.json"], describe)


def _document(routes: Sequence[Route], config: ServerConfig) -> Json:
    replies = [REPLIES[f"{route.methods[0]} {route.paths[0]}"] for route in routes]
    types: list[Any] = [Error, AnthropicError, *(route.body for route in routes if route.body)]
    types += [kind for reply in replies for kind in (*reply.json, *reply.events)]
    references, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(types, references, strict=True))

    paths: Json = {}
    for route, reply in zip(routes, replies, strict=True):
        operation = _operation(route, reply, schemas)
        if config.keys_for(route.admin) and not route.public:
            operation["security"] = [{scheme: []} for scheme in _KEY_SCHEMES]
        for path in route.paths:
            parameters = [
                {"name": name, "in": "path", "required": True, "schema": _STRING}
                for name in re.findall(r"\{(\w+)\}", path)
            ]
            methods = paths.setdefault(path, {"parameters": parameters})
            methods |= {method.lower(): operation for method in route.methods}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Surefoot", "version": surefoot.__version__},
        "servers": [{"url": root_path(config) or "/"}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": _KEY_SCHEMES},
    }


def _operation(route: Route, reply: Reply, schemas: dict[Any, Json]) -> Json:
    def content(media_type: str, types: Sequence[Any]) -> Json:
        options = [schemas[kind] for kind in types]
        schema = options[0] if len(options) == 1 else {"anyOf": options}
        return {media_type: {"schema": schema}} if options else {}

    success = content("application/json", reply.json) | content("text/event-stream", reply.events)
    if reply.media_type:
        success[reply.media_type] = {"schema": _STRING}
    note = " In a stream, the schema is that of each event's data." if reply.events else ""
    error = AnthropicError if route.paths[0].startswith("/v1/messages") else Error
    operation: Json = {
        "summary": route.handler.__doc__ or "",
        "responses": {
            "200": {"description": f"Success.{note}", "content": success},
            "default": {"description": "Error.", "content": content("application/json", [error])},
        },
    }
    if route.body:
        body = content("application/json", [route.body])
        operation["requestBody"] = {"required": route.needs_body, "content": body}
    return operation
