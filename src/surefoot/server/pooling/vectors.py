"""/v1/embeddings, /classify and /pooling: a vector for each input."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
from msgspec import field
from starlette.responses import Response

from surefoot.core.errors import InvalidRequest
from surefoot.core.pooling import Task
from surefoot.frontend.pooling.job import Job, Jobs, Result
from surefoot.frontend.requests.inputs import Request
from surefoot.server.chat.conversation import Conversation, Message
from surefoot.server.http.encoding import Json, packed
from surefoot.server.http.routes import Route
from surefoot.server.pooling.common import PoolingBody, answer
from surefoot.server.service import Service, split_prompts


class InputBody(PoolingBody, kw_only=True):
    refused: ClassVar[Mapping[str, str]] = {"chat_template": "start the server with it instead"}

    input: str | list[int | str | list[int]] | None = None
    add_special_tokens: bool | None = None
    prompt_name: str | None = None

    messages: list[Message] | None = None  # In place of `input`.
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = False
    continue_final_message: bool = False


class EmbeddingBody(InputBody, kw_only=True):
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"  # These two apply to base64.
    endianness: Literal["native", "little", "big"] = "native"

    def encoded(self, data: np.ndarray) -> Any:
        if self.encoding_format == "float":
            return packed(data.tolist()) if data.ndim == 1 else map(self.encoded, data)
        dtype = np.dtype(self.embed_dtype).newbyteorder(self.endianness)
        return base64.b64encode(data.astype(dtype).tobytes()).decode()


class PoolBody(EmbeddingBody, kw_only=True):
    task: Task | None = None


async def embed(service: Service, body: EmbeddingBody) -> Response:
    """An embedding of each input."""

    def entry(data: np.ndarray) -> Json:
        return {"object": "embedding", "embedding": body.encoded(data)}

    return await _answer(service, body, "embd-", entry, task="embed", dimensions=body.dimensions)


async def classify(service: Service, body: InputBody) -> Response:
    """The probability of each label, for each input."""

    def entry(data: np.ndarray) -> Json:
        assert service.engine.info.pooler
        label = service.engine.info.pooler.labels[data.argmax()]
        return {"label": label, "probs": packed(data.tolist()), "num_classes": len(data)}

    return await _answer(service, body, "classify-", entry, task="classify")


async def pool(service: Service, body: PoolBody) -> Response:
    """The results of any of the model's tasks, also of those that give a row for each token."""

    def entry(data: np.ndarray) -> Json:
        return {"object": "pooling", "data": body.encoded(data)}

    return await _answer(service, body, "pool-", entry, task=body.task, dimensions=body.dimensions)


async def _answer(
    service: Service,
    body: InputBody,
    id_prefix: str,
    entry: Callable[[np.ndarray], Json],
    **settings: Any,
) -> Response:
    params = body.params(prompt_name=body.prompt_name, **settings)

    def make(jobs: Jobs, like: Request) -> Job:
        like = replace(like, add_special_tokens=body.add_special_tokens)
        inputs = [replace(like, prompt=prompt) for prompt in _prompts(service, body, params.task)]
        return jobs.pool(inputs, [params] * len(inputs))

    def write(results: list[Result]) -> Json:
        entries = ({"index": i} | entry(result.data) for i, result in enumerate(results))
        return {"object": "list", "data": entries}

    return await answer(service, body, id_prefix, make, write)


def _prompts(service: Service, body: InputBody, task: Task | None) -> list[Any]:
    if (body.input is None) == (body.messages is None):
        raise InvalidRequest("Give either `input` or `messages`.", "input")
    if body.input is None:
        conversation = Conversation(
            body.messages or [],
            variables=body.chat_template_kwargs,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
        )
        return [conversation.chat(service.config)]
    prompts = split_prompts(body.input, "input")
    if task != "embed" or body.add_special_tokens is False:
        return prompts
    return [each if isinstance(each, str) else service.client_ids.read(each) for each in prompts]


ROUTES = [
    Route(["POST"], ["/v1/embeddings"], embed, EmbeddingBody),
    Route(["POST"], ["/classify"], classify, InputBody),
    Route(["POST"], ["/pooling"], pool, PoolBody),
]
