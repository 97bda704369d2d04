"""Whether the server is alive, whether it is ready, and which version it is."""

import asyncio

from starlette.responses import Response

import surefoot
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.requests.params import SamplingParams
from surefoot.server.http.encoding import json_response
from surefoot.server.http.errors import ApiError
from surefoot.server.http.routes import Route
from surefoot.server.service import Service

PROBE_SECONDS = 20


async def live(service: Service) -> Response:
    """200 while the server runs, also while its engine is being replaced."""
    return Response()


async def ready(service: Service) -> Response:
    """200 if the engine is up, and 503 if not."""
    await service.engine.check_health()
    return Response()


async def generates(service: Service) -> Response:
    """200 if the model gives a token in time, and 503 if not."""
    await ready(service)
    probe = Request([0], SamplingParams(max_tokens=1, temperature=0), priority=-(2**63))
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            with await service.engine.submit([probe]) as stream:
                await stream.results()
    except TimeoutError:
        raise ApiError(503, f"The model gave no token within {PROBE_SECONDS} s.") from None
    return Response()


async def version(service: Service) -> Response:
    """Surefoot's version."""
    return json_response({"version": surefoot.__version__})


ROUTES = [
    Route(["GET"], ["/health/live"], live, public=True, polled=True),
    Route(["GET"], ["/health"], ready, public=True, polled=True),
    Route(["GET"], ["/health_generate"], generates, public=True),
    Route(["GET"], ["/version"], version),
]
