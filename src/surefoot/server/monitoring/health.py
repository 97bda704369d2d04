"""What monitors and routers ask: whether the server is alive and ready, its load, its version."""

import asyncio
import time
from weakref import WeakKeyDictionary

from starlette.responses import Response

import surefoot
from surefoot.frontend.requests.inputs import PoolingRequest, Request
from surefoot.frontend.requests.params import SamplingParams
from surefoot.server.http.encoding import json_response
from surefoot.server.http.errors import ApiError
from surefoot.server.http.routes import Route
from surefoot.server.service import Service

PROBE_SECONDS = 20
PROBE_REUSE_SECONDS = 5

# Each server's latest probe. It returns when it ended, and its error if it failed.
_probes: WeakKeyDictionary[Service, asyncio.Task[tuple[float, str | None]]] = WeakKeyDictionary()


async def live(service: Service) -> Response:
    """200 while the server runs, also while its engine is being replaced."""
    return Response()


async def ready(service: Service) -> Response:
    """200 if the engine is up, and 503 if not."""
    await service.engine.check_health()
    return Response()


async def generates(service: Service) -> Response:
    """200 if the model has just given a token in time, and 503 if not."""
    await ready(service)
    controller = service.engine.controller
    if controller.is_paused() or controller.is_sleeping():  # On purpose, so nothing is wrong.
        return Response()
    # A probe needs no key and goes ahead of all requests, so callers must share one.
    probe = _probes.get(service)
    if not probe or (probe.done() and time.monotonic() - probe.result()[0] > PROBE_REUSE_SECONDS):
        probe = _probes[service] = asyncio.create_task(_probe(service))
    _, failure = await asyncio.shield(probe)
    if failure:
        raise ApiError(503, failure)
    return Response()


async def _probe(service: Service) -> tuple[float, str | None]:
    pooling = PoolingRequest("last") if service.engine.info.pooler else None
    params = SamplingParams(max_tokens=0 if pooling else 1, temperature=0)
    request = Request([0], params, priority=-(2**63), pooling=pooling)
    failure = None
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            with await service.engine.submit([request]) as stream:
                await stream.results()
    except TimeoutError:
        failure = f"The model gave no token within {PROBE_SECONDS} s."
    except Exception as error:
        failure = ApiError.of(error).message
    return time.monotonic(), failure


async def load(service: Service) -> Response:
    """The number of requests that are running or waiting."""
    return json_response({"server_load": service.engine.num_requests})


async def version(service: Service) -> Response:
    """Surefoot's version."""
    return json_response({"version": surefoot.__version__})


ROUTES = [
    Route(["GET"], ["/health/live"], live, public=True, polled=True),
    Route(["GET"], ["/health"], ready, public=True, polled=True),
    Route(["GET", "POST"], ["/ping"], ready, public=True, polled=True),
    Route(["GET"], ["/health_generate"], generates, public=True),
    Route(["GET"], ["/load"], load, public=True, polled=True),
    Route(["GET"], ["/version"], version),
]
