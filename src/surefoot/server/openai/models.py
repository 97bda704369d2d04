"""/v1/models. A model's card has OpenAI's fields, vLLM's and Anthropic's at once."""

from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from surefoot.server.http.encoding import Json, json_response
from surefoot.server.http.routes import Route
from surefoot.server.service import Service


async def models(service: Service) -> Response:
    """The one model, under each of its names."""
    cards = [_card(service, name) for name in service.names]
    page = {"has_more": False, "first_id": service.names[0], "last_id": service.names[-1]}
    return json_response({"object": "list", "data": cards} | page)


async def model(service: Service, request: Request) -> Response:
    """The model, under one of its names."""
    service.check_model(name := request.path_params["id"])
    return json_response(_card(service, name))


def _card(service: Service, name: str) -> Json:
    info = service.engine.info
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "surefoot",
        "root": info.config.model,
        "parent": None,
        "max_model_len": info.context_limit,
        "permission": [],
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(service.started, UTC),
        "lifecycle": "active",
        "max_input_tokens": info.context_limit,
    }


ROUTES = [
    Route(["GET"], ["/v1/models"], models),
    Route(["GET"], ["/v1/models/{id}"], model, with_request=True),
]
