"""/openapi.json."""

from collections.abc import Sequence
from typing import Any

import msgspec
from starlette.responses import Response

import surefoot
from surefoot.server.http.encoding import json_response
from surefoot.server.http.routes import Route
from surefoot.server.service import Service


def route(routes: Sequence[Route]) -> Route:
    async def describe(service: Service) -> Response:
        """This description of the API."""
        bodies = [route.body for route in routes if route.body]
        references, components = msgspec.json.schema_components(
            bodies, ref_template="#/components/schemas/{name}"
        )
        schemas = dict(zip(bodies, references, strict=True))
        paths: dict[str, Any] = {}
        for route in routes:
            operation: dict[str, Any] = {
                "summary": route.handler.__doc__ or "",
                "responses": {"200": {"description": "Done"}, "4XX": {"description": "Refused"}},
            }
            if route.body:
                content = {"application/json": {"schema": schemas[route.body]}}
                operation["requestBody"] = {"required": True, "content": content}
            for path in route.paths:
                paths.setdefault(path, {}).update({m.lower(): operation for m in route.methods})
        return json_response(
            {
                "openapi": "3.1.0",
                "info": {"title": "Surefoot", "version": surefoot.__version__},
                "paths": paths,
                "components": {"schemas": components},
            }
        )

    return Route(["GET"], ["/openapi.json"], describe)
