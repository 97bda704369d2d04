"""The fields that all pooling routes take, and the running of their jobs."""

import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

from starlette.responses import Response

from surefoot.frontend.pooling.job import Job, Jobs, Result
from surefoot.frontend.pooling.types import PoolingParams
from surefoot.frontend.requests.group import RequestGroup
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.requests.size_limit import InputLimit
from surefoot.server.http.bodies import Body
from surefoot.server.http.context import note_stream
from surefoot.server.http.encoding import Json
from surefoot.server.http.streaming import write_large
from surefoot.server.service import Label, Service, new_id


class PoolingBody(Body, kw_only=True):
    model: str = ""
    user: str | None = None
    request_id: Label | None = None
    priority: int = 0
    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = None
    activation: bool | None = None  # vLLM's earlier names for it.
    normalize: bool | None = None

    def spelling(self) -> Mapping[str, str]:
        return {"prompt": "input"}

    def params(self, **own: Any) -> PoolingParams:
        return PoolingParams(
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            use_activation=self.activation if self.use_activation is None else self.use_activation,
            normalize=self.normalize,
            **own,
        )


async def answer(
    service: Service,
    body: PoolingBody,
    id_prefix: str,
    make: Callable[[Jobs, Request], Job],
    write: Callable[[list[Result]], Json],
) -> Response:
    """`make` gets a request that lacks only its prompt. Both functions run in a thread."""
    engine, id = service.engine, id_prefix + (body.request_id or new_id())
    salt, adapter = body.cache_salt, service.adapter
    like = Request("", request_id=id, cache_salt=salt, priority=body.priority, adapter=adapter)

    def prepare() -> tuple[Job, RequestGroup]:
        limit = InputLimit(engine.info.context_limit)
        job = make(Jobs(engine.tokenizer, engine.info, limit), like)
        return job, engine.process(job.requests)

    job, group = await engine.prepare(prepare)
    note_stream(stream := engine.admit(group))
    await stream.results()

    def reply() -> Json:
        tokens = sum(request.submit.prompt_length for request in group.requests)
        return {
            "id": id,
            "created": int(time.time()),
            "model": service.name,
            "system_fingerprint": service.fingerprint(stream),
            "metadata": {"weight_version": stream.weights.version},
            **write(job.results(group.requests)),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    return await write_large(reply)
