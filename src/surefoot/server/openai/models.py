"""/v1/models. A model's card has OpenAI's fields, vLLM's and Anthropic's at once."""

from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from surefoot.frontend.requests.inputs import Adapter
from surefoot.server.http.encoding import Json, json_response
from surefoot.server.http.routes import Route
from surefoot.server.service import Service


async def models(service: Service) -> Response:
    """The model under each of its names, and then its LoRA adapters."""
    cards = [_card(service, name) for name in service.names]
    cards += [_card(service, name, each) for name, each in service.engine.adapters.named.items()]
    page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return json_response({"object": "list", "data": cards} | page)


async def model(service: Service, request: Request) -> Response:
    """The model under one of its names, or an adapter."""
    name = request.path_params["id"]
    return json_response(_card(service, name, service.for_model(name).adapter))


def _card(service: Service, name: str, adapter: Adapter | None = None) -> Json:
    info, created = service.engine.info, adapter.loaded_at if adapter else service.started
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "surefoot",
        "root": adapter.path if adapter else info.config.model,
        "parent": service.name if adapter else None,
        "max_model_len": info.context_limit,
        "input_modalities": ["text", "image"] if service.takes_images else ["text"],
        "permission": [],
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC),
        "lifecycle": "active",
        "max_input_tokens": info.context_limit,
    }


ROUTES = [
    Route(["GET"], ["/v1/models"], models),
    Route(["GET"], ["/v1/models/{id}"], model, with_request=True),
]
