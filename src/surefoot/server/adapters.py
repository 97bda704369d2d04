"""The routes of vLLM and SGLang that load and unload LoRA adapters."""

from collections.abc import Awaitable
from typing import Annotated

from msgspec import Meta
from starlette.responses import PlainTextResponse, Response

from surefoot.core.errors import InvalidRequest
from surefoot.server.http.bodies import Body
from surefoot.server.http.encoding import json_response
from surefoot.server.http.errors import ApiError
from surefoot.server.http.routes import Route
from surefoot.server.service import Service


class UnloadAdapterBody(Body, kw_only=True):
    lora_name: Annotated[str, Meta(min_length=1, max_length=512)]


class LoadAdapterBody(UnloadAdapterBody, kw_only=True):
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
    load_inplace: bool = False


async def load(service: Service, body: LoadAdapterBody) -> Response:
    """Load an adapter, which requests then choose by its name."""
    _require_opt_in(service)
    if (name := body.lora_name) in service.names:
        raise InvalidRequest(f"`{name}` is the name of the base model.", "lora_name")
    await service.engine.change_adapters(
        service.engine.adapters.load, name, body.lora_path, body.load_inplace
    )
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")


async def unload(service: Service, body: UnloadAdapterBody) -> Response:
    """Unload an adapter. The requests that have begun with it still finish."""
    _require_opt_in(service)
    if (name := body.lora_name) not in service.engine.adapters.named:
        raise ApiError(404, f"The adapter `{name}` is not loaded.", "lora_name")
    await service.engine.change_adapters(service.engine.adapters.unload, name)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


async def sglang_load(service: Service, body: LoadAdapterBody) -> Response:
    """Load an adapter, with SGLang's reply."""
    return await _as_sglang(service, load(service, body))


async def sglang_unload(service: Service, body: UnloadAdapterBody) -> Response:
    """Unload an adapter, with SGLang's reply."""
    return await _as_sglang(service, unload(service, body))


async def _as_sglang(service: Service, change: Awaitable[Response]) -> Response:
    problem = ""
    try:
        await change
    except (ApiError, InvalidRequest) as error:
        problem = ApiError.of(error).text
    loaded = {name: each.path for name, each in service.engine.adapters.named.items()}
    reply = {"success": not problem, "error_message": problem, "loaded_adapters": loaded}
    return json_response(reply, 400 if problem else 200)


def _require_opt_in(service: Service) -> None:
    """A caller of these routes can make the server read its files, and download from the hub."""
    if not service.config.allow_runtime_lora_updating:
        raise ApiError(
            404,
            "Adapters can be loaded and unloaded only with --allow-runtime-lora-updating, or with "
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1.",
        )


ROUTES = [
    Route(["POST"], ["/v1/load_lora_adapter"], load, LoadAdapterBody, admin=True),
    Route(["POST"], ["/v1/unload_lora_adapter"], unload, UnloadAdapterBody, admin=True),
    Route(["POST"], ["/load_lora_adapter"], sglang_load, LoadAdapterBody, admin=True),
    Route(["POST"], ["/unload_lora_adapter"], sglang_unload, UnloadAdapterBody, admin=True),
]
