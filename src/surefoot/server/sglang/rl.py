"""SGLang's routes for RL: pause, sleep, and new weights from a disk, a request or a trainer."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import ClassVar, Literal

from msgspec import structs
from starlette.responses import Response

from surefoot.core.errors import SurefootError
from surefoot.frontend.control.controller import DEFAULT_GROUP, Controller, Mode, in_own_thread
from surefoot.server.http.bodies import Body
from surefoot.server.http.encoding import json_response
from surefoot.server.http.errors import ApiError
from surefoot.server.http.routes import Route
from surefoot.server.service import Service


class _WeightsBody(Body, kw_only=True):
    weight_version: str | None = None
    abort_all_requests: bool = False
    flush_cache: bool = True  # New weights always empty the cache.


class DiskBody(_WeightsBody, kw_only=True):
    refused: ClassVar[Mapping[str, str]] = {"keep_pause": "call /pause_generation first"}

    model_path: str


class TensorsBody(_WeightsBody, kw_only=True):
    serialized_named_tensors: list[bytes]  # Each is a safetensors file, in base64.
    selector: Literal["target", "all"] = "all"


class BroadcastsBody(_WeightsBody, kw_only=True):
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    group_name: str = DEFAULT_GROUP
    load_format: str | None = None
    selector: Literal["target", "all"] = "all"


class LeaveBody(Body, kw_only=True):
    group_name: str = DEFAULT_GROUP


class JoinBody(LeaveBody, kw_only=True):
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: str = "nccl"


class PauseBody(Body, kw_only=True):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class TagsBody(Body, kw_only=True):
    tags: list[str] | None = None


async def _outcome(service: Service, call: Callable[[Controller], object]) -> Response:
    """SGLang's clients read `success` and `message`, also of a failure."""
    try:
        await in_own_thread(lambda: call(service.engine.controller))
    except SurefootError as error:
        failure = ApiError.of(error)
        return json_response({"success": False, "message": failure.text}, failure.status)
    return json_response({"success": True, "message": "Success."})


async def _update(
    service: Service, body: _WeightsBody, call: Callable[[Controller], None]
) -> Response:
    if body.abort_all_requests:
        await service.engine.abort_all()
    return await _outcome(service, call)


async def from_disk(service: Service, body: DiskBody) -> Response:
    """Replace the weights with those of a folder or a hub name."""
    path, version = body.model_path, body.weight_version
    return await _update(service, body, lambda it: it.update_weights_from_disk(path, version))


async def from_tensors(service: Service, body: TensorsBody) -> Response:
    """Replace some tensors with those of safetensors files. Pickles are refused."""
    files = dict.fromkeys(body.serialized_named_tensors)  # SGLang's clients send one per rank.
    writers = [partial(Path.write_bytes, data=data) for data in files]
    return await _update(service, body, lambda it: it.gather(writers, body.weight_version))


async def from_group(service: Service, body: BroadcastsBody) -> Response:
    """Replace some tensors with those that the trainer broadcasts."""
    tensors = body.names, body.dtypes, body.shapes
    options = body.group_name, body.load_format, body.weight_version
    return await _update(
        service, body, lambda it: it.update_weights_from_distributed(*tensors, *options)
    )


async def join(service: Service, body: JoinBody) -> Response:
    """Join a trainer's torch.distributed group."""
    return await _outcome(service, lambda it: it.init_weights_update_group(**structs.asdict(body)))


async def leave(service: Service, body: LeaveBody) -> Response:
    """Leave that group."""
    return await _outcome(service, lambda it: it.destroy_weights_update_group(body.group_name))


async def begin(service: Service) -> Response:
    """Gather the tensors that come from now on."""
    return await _outcome(service, Controller.start_weight_update)


async def end(service: Service) -> Response:
    """Apply all the tensors that have gathered, or none."""
    return await _outcome(service, Controller.finish_weight_update)


async def pause(service: Service, body: PauseBody) -> Response:
    """Hold new requests back, and end the open ones or keep them for later."""
    mode: Mode = "abort" if body.mode == "abort" else "keep"
    return await _outcome(service, lambda it: it.pause_generation(mode=mode))


async def resume(service: Service) -> Response:
    """Apply the tensors that came during the pause, and end it."""
    return await _outcome(service, Controller.resume_generation)


async def release(service: Service, body: TagsBody) -> Response:
    """Give back the memory of these parts, or of all."""
    return await _outcome(service, lambda it: it.release_memory_occupation(body.tags))


async def reoccupy(service: Service, body: TagsBody) -> Response:
    """Wake these parts, or all."""
    return await _outcome(service, lambda it: it.wake_up(body.tags))


_change = partial(Route, ["POST"], admin=True)

ROUTES = [
    _change(["/update_weights_from_disk"], from_disk, DiskBody),
    _change(["/update_weights_from_tensor"], from_tensors, TensorsBody),
    _change(["/update_weights_from_distributed"], from_group, BroadcastsBody),
    _change(["/init_weights_update_group"], join, JoinBody),
    _change(["/destroy_weights_update_group"], leave, LeaveBody, needs_body=False),
    _change(["/begin_weight_update"], begin),
    _change(["/end_weight_update"], end),
    _change(["/pause_generation"], pause, PauseBody, needs_body=False),
    _change(["/continue_generation"], resume),
    _change(["/release_memory_occupation"], release, TagsBody, needs_body=False),
    _change(["/resume_memory_occupation"], reoccupy, TagsBody, needs_body=False),
]
