"""/v1/models."""

from starlette.responses import Response

from surefoot.server.http.encoding import json_response
from surefoot.server.http.routes import Route
from surefoot.server.service import Service


async def models(service: Service) -> Response:
    """The one model, under each of its names."""
    info = service.engine.info
    card = {
        "object": "model",
        "created": service.started,
        "owned_by": "surefoot",
        "root": info.config.model,
        "parent": None,
        "max_model_len": info.context_limit,
        "permission": [],
    }
    return json_response({"object": "list", "data": [{"id": id} | card for id in service.names]})


ROUTES = [Route(["GET"], ["/v1/models"], models)]
