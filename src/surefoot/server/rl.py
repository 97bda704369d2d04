"""vLLM's routes for RL: pause, sleep, and new weights over NCCL. SGLang's are in its folder."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, cast

from starlette.requests import Request
from starlette.responses import Response

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.control.controller import Mode, in_own_thread
from surefoot.server.http.bodies import Body
from surefoot.server.http.encoding import Json, json_response
from surefoot.server.http.routes import Route
from surefoot.server.service import Service


class InitBody(Body, kw_only=True):
    init_info: dict[str, Any]


class UpdateBody(Body, kw_only=True):
    update_info: dict[str, Any]


class FinishBody(Body, kw_only=True):
    refused: ClassVar[Mapping[str, str]] = {"baseline": "weights have no checksums here"}

    weight_version: str | None = None


class VersionBody(Body, kw_only=True):
    new_version: str


class AbortManyBody(Body, kw_only=True):
    request_ids: list[str] | None = None


def _mode(request: Request) -> Mode:
    """The controller checks it."""
    waits = request.query_params.get("wait_for_inflight_requests", "").lower() in ("true", "1")
    return cast(Mode, request.query_params.get("mode", "wait" if waits else "abort"))


async def pause(service: Service, request: Request) -> Response:
    """Hold new requests back. The query's `mode` is abort, wait or keep, for the open ones."""
    await in_own_thread(lambda: service.engine.controller.pause_generation(mode=_mode(request)))
    return json_response({"status": "paused"})


async def resume(service: Service) -> Response:
    """End a pause."""
    await in_own_thread(service.engine.controller.resume_generation)
    return json_response({"status": "resumed"})


async def is_paused(service: Service) -> Response:
    """Whether generation is paused."""
    return json_response({"is_paused": service.engine.controller.is_paused()})


async def sleep(service: Service, request: Request) -> Response:
    """Give back the memory of the weights and the caches. The query has `level` and `mode`."""
    if (level := request.query_params.get("level", "1")) not in ("0", "1", "2"):
        raise InvalidRequest("`level` must be 0, 1 or 2.", "level")
    await in_own_thread(lambda: service.engine.controller.sleep(int(level), _mode(request)))
    return json_response({"status": "sleeping"})


async def release_caches(service: Service) -> Response:
    """Give back the memory of the caches, once the open requests have finished."""
    await in_own_thread(lambda: service.engine.controller.release_memory_occupation(["kv_cache"]))
    return json_response({"status": "kv_cache_released"})


async def wake_up(service: Service, request: Request) -> Response:
    """Wake the parts that the query's `tags` name, or all."""
    tags = request.query_params.getlist("tags")
    awake = await in_own_thread(lambda: service.engine.controller.wake_up(tags))
    return json_response({"status": "awake" if awake else "sleeping"})


async def is_sleeping(service: Service) -> Response:
    """Whether any part is asleep."""
    return json_response({"is_sleeping": service.engine.controller.is_sleeping()})


async def init_transfer(service: Service, body: InitBody) -> Response:
    """Join a trainer's NCCL group."""
    await in_own_thread(lambda: service.engine.controller.init_weight_transfer_engine(body))
    return json_response({"message": "Weight transfer initialized"})


async def shut_down_transfer(service: Service) -> Response:
    """Leave that group."""
    await in_own_thread(service.engine.controller.shutdown_weight_transfer_engine)
    return json_response({"message": "Weight transfer shut down"})


async def start_update(service: Service) -> Response:
    """Gather the tensors that come from now on."""
    await in_own_thread(service.engine.controller.start_weight_update)
    return json_response({"message": "Weight update started"})


async def update(service: Service, body: UpdateBody) -> Response:
    """Receive tensors from the trainer's NCCL group."""
    await in_own_thread(lambda: service.engine.controller.update_weights(body))
    return json_response({"message": "Weights updated"})


async def finish_update(service: Service, body: FinishBody) -> Response:
    """Apply all the tensors that have gathered, or none."""
    await in_own_thread(lambda: service.engine.controller.finish_weight_update(body.weight_version))
    return json_response({"message": "Weight update finished"})


async def rename_weights(service: Service, body: VersionBody) -> Response:
    """Change what replies call the weights."""
    await in_own_thread(lambda: service.engine.controller.update_weight_version(body.new_version))
    return json_response({"success": True, "new_version": body.new_version})


async def weight_info(service: Service) -> Response:
    """What replies call the weights."""
    return json_response({"weight_version": service.engine.controller.get_weight_version()})


async def world_size(service: Service) -> Response:
    """The number of ranks with which this server joins a trainer's group."""
    return json_response({"world_size": service.engine.info.config.all_ranks})


async def reset_caches(service: Service) -> Response:
    """Empty the prefix cache, but for what running requests hold. Encoded images stay valid."""
    await service.engine.reset_prefix_cache()
    return json_response({"success": True})


async def abort_many(service: Service, body: AbortManyBody) -> Response:
    """End the requests that have these ids, or all requests."""
    engine = service.engine
    await (engine.abort(body.request_ids) if body.request_ids else engine.abort_all())
    return json_response({"status": "aborted"})


def vllm_config(service: Service) -> Json:
    """The part of vLLM's /server_info that TRL reads before it trains."""
    config = service.engine.info.config
    model = {
        "model": config.model,
        "dtype": config.dtype,
        "max_model_len": config.max_model_len,
        "logprobs_mode": config.logprobs_mode,
        "return_sampling_mask": False,
        # TRL asks this to learn whether it may send floats. --quantization rounds them at load.
        "quantization": None,
    }
    lora = dict.fromkeys(("max_loras", "max_lora_rank"), 2**31 - 1)  # Neither has a limit.
    return {
        "model_config": model,
        "parallel_config": {
            "tensor_parallel_size": config.tensor_parallel_size,
            "pipeline_parallel_size": config.pipeline_parallel_size,
            "data_parallel_size": config.data_parallel_size,
        },
        "weight_transfer_config": {"backend": "nccl"},
        "lora_config": lora if config.enable_lora else None,
    }


_change = partial(Route, ["POST"], admin=True)
_RESETS = ["/reset_prefix_cache", "/reset_encoder_cache", "/reset_mm_cache"]

ROUTES = [
    _change(["/pause"], pause, with_request=True),
    _change(["/resume"], resume),
    _change(["/sleep"], sleep, with_request=True),
    _change(["/release_kv_cache_memory"], release_caches),
    _change(["/wake_up"], wake_up, with_request=True),
    _change(["/init_weight_transfer_engine"], init_transfer, InitBody),
    _change(["/shutdown_weight_transfer_engine"], shut_down_transfer),
    _change(["/start_weight_update"], start_update),
    _change(["/update_weights"], update, UpdateBody),
    _change(["/finish_weight_update"], finish_update, FinishBody, needs_body=False),
    _change(["/update_weight_version"], rename_weights, VersionBody),
    Route(["POST"], ["/abort_requests"], abort_many, AbortManyBody, needs_body=False),
    Route(["POST"], _RESETS, reset_caches),
    Route(["GET"], ["/is_paused"], is_paused),
    Route(["GET"], ["/is_sleeping"], is_sleeping),
    Route(["GET"], ["/weight_info", "/get_weight_version"], weight_info),
    Route(["GET"], ["/get_world_size"], world_size),
]
