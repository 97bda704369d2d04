"""The routes that describe the server, abort its requests and flush its cache."""

from msgspec import structs
from starlette.responses import PlainTextResponse, Response

import surefoot
from surefoot.core.batch import PAGE_SIZE
from surefoot.core.errors import InvalidRequest
from surefoot.server.config import SECRET_FIELDS
from surefoot.server.http.bodies import Body
from surefoot.server.http.encoding import Json, json_response
from surefoot.server.http.routes import Route
from surefoot.server.rl import vllm_config
from surefoot.server.service import Service


class AbortBody(Body, kw_only=True):
    rid: str = ""
    abort_all: bool = False


async def abort(service: Service, body: AbortBody) -> Response:
    """End the requests that have this id, or all requests."""
    if body.abort_all:
        await service.engine.abort_all()
    elif body.rid:
        await service.engine.abort(body.rid)
    else:
        raise InvalidRequest("Give `rid`, or set `abort_all`.", "rid")
    return Response()


async def flush_cache(service: Service) -> Response:
    """Empty the prefix cache, unless requests are open and not paused."""
    if service.engine.num_requests and not service.engine.controller.is_paused():
        return PlainTextResponse("The cache was not flushed, since requests are open.\n", 400)
    await service.engine.reset_prefix_cache()
    return PlainTextResponse("Cache flushed.\n")


def _model(service: Service) -> Json:
    config = service.engine.info.config
    return {
        "model_path": config.model,
        "tokenizer_path": config.tokenizer or config.model,
        "is_generation": True,
        "has_image_understanding": service.takes_images,
        "served_model_name": service.name,
        "weight_version": service.engine.controller.get_weight_version(),
    }


async def model_info(service: Service) -> Response:
    """The model, by the name that it was launched with."""
    return json_response(_model(service))


async def server_info(service: Service) -> Response:
    """The settings in force, without the keys and passwords."""
    info, stats = service.engine.info, service.engine.stats()
    settings = structs.asdict(info.config) | structs.asdict(service.config)
    for name in SECRET_FIELDS:
        del settings[name]
    del settings["served_model_names"]  # SGLang has only `served_model_name`.
    accept_length = stats.generation_tokens / max(stats.decode_steps, 1)
    sglang_fields = {
        "version": surefoot.__version__,
        "context_length": info.context_limit,
        "max_running_requests": info.config.max_num_seqs,
        "max_total_num_tokens": info.pages * PAGE_SIZE,
        "internal_states": [{"avg_spec_accept_length": accept_length}],
    }
    return json_response(
        settings | _model(service) | sglang_fields | {"vllm_config": vllm_config(service)}
    )


ROUTES = [
    Route(["POST"], ["/abort_request"], abort, AbortBody),
    Route(["GET", "POST"], ["/flush_cache"], flush_cache),
    Route(["GET"], ["/get_model_info", "/model_info"], model_info),
    Route(["GET"], ["/get_server_info", "/server_info"], server_info),
]
