"""The bodies and handlers of /v1/responses."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from msgspec import field
from starlette.requests import Request
from starlette.responses import Response

from surefoot.core.errors import InvalidRequest, PromptTooLong
from surefoot.frontend.requests.params import SamplingParams
from surefoot.server.chat.conversation import Budget, Conversation, Message
from surefoot.server.chat.store import StoredResponse
from surefoot.server.constraints import json_constraint, one_constraint
from surefoot.server.http.bodies import Body
from surefoot.server.http.encoding import Json, encode, json_response
from surefoot.server.http.errors import ApiError
from surefoot.server.http.guard import caller
from surefoot.server.http.routes import Answer, Route
from surefoot.server.openai.responses.history import History, find
from surefoot.server.openai.responses.items import ItemReader, ReasoningOptions, TextOptions
from surefoot.server.openai.responses.reply import ResponseReply
from surefoot.server.openai.responses.toolset import Choice
from surefoot.server.service import Service, new_id

_NO_LOGPROBS = "/v1/chat/completions gives logprobs"


class CountBody(Body, kw_only=True):
    refused: ClassVar[Mapping[str, str]] = {
        "background": "each response is made while its client waits",
        "conversation": "use `previous_response_id`",
        "prompt": "send its text as `instructions`",
        "top_logprobs": _NO_LOGPROBS,
    }

    model: str = ""
    input: str | list[Json]
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Sequence[Json] = ()
    tool_choice: Literal["none", "auto", "required"] | Choice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = field(default_factory=TextOptions)
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    thinking_token_budget: Budget = -1
    truncation: Literal["auto", "disabled"] = "disabled"  # Under either, too long is an error.
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def spelling(self) -> Mapping[str, str]:
        own = {"prompt": "input", "messages": "input", "max_tokens": "max_output_tokens"}
        own["reasoning_effort"] = "reasoning.effort"
        return own | dict.fromkeys(("structured_outputs", "response_format"), "text.format")

    def conversation(self, reader: ItemReader) -> Conversation:
        system = [Message("system", self.instructions)] if self.instructions else []
        choice, allowed = reader.tools.choose(self.tool_choice)
        return Conversation(
            system + reader.messages,
            reader.tools.listed(),
            choice,
            self.parallel_tool_calls,
            self.chat_template_kwargs,
            effort=reader.effort,
            thinking_budget=self.thinking_token_budget,
            deferred_tools=list(reader.tools.tools.values()),
            allowed_tools=allowed,
            images=reader.images.sources,
        )


class ResponsesBody(CountBody, kw_only=True):
    stream: bool = False
    store: bool = True
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    include: Sequence[str] = ()  # Reasoning comes as plain text, and hosted tools never run.
    cache_salt: str | None = None
    priority: int = 0
    metadata: dict[str, str] = field(default_factory=dict)
    user: str | None = None


async def _read(service: Service, body: CountBody, key: bytes) -> tuple[ItemReader, list[Json]]:
    """The whole conversation: as read, and as items."""
    given = (
        body.input if isinstance(body.input, list) else [{"role": "user", "content": body.input}]
    )
    history = History.look_up(service.responses, key, body.previous_response_id, given)

    def read() -> tuple[ItemReader, list[Json]]:
        images = service.engine.image_list()
        reader = ItemReader(body.tools, body.reasoning.effort, body.text.format, images)
        reader.read(earlier := history.earlier_items(), "previous_response_id")
        reader.read(items := history.resolve(given), "input")
        return reader, earlier + items

    return await asyncio.to_thread(read)


async def count_tokens(service: Service, body: CountBody, request: Request) -> Response:
    """How many tokens a conversation's prompt has."""
    reader, _ = await _read(service, body, caller(request))
    tokens = await service.tokenize(body.conversation(reader))
    return json_response({"object": "response.input_tokens", "input_tokens": len(tokens)})


async def respond(service: Service, body: ResponsesBody, request: Request) -> Answer:
    """Answer a conversation."""
    if "message.output_text.logprobs" in body.include:
        raise InvalidRequest(f"`include` cannot ask for logprobs: {_NO_LOGPROBS}.", "include")
    id, key = new_id("resp_"), caller(request)
    reader, items = await _read(service, body, key)
    kind, schema = reader.format.type, reader.format.schema
    constraint = {} if kind == "text" else json_constraint(kind, schema, "text.format.schema")
    params = service.params(
        body.stream,
        max_tokens=body.max_output_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        seed=body.seed,
        structured_outputs=one_constraint({"text.format": constraint}),
    )
    conversation = body.conversation(reader)
    try:
        stream, plan = await service.converse(
            conversation, params, id, cache_salt=body.cache_salt, priority=body.priority
        )
    except PromptTooLong as error:
        raise ApiError(400, str(error), "input", "context_length_exceeded") from None

    def store(response: Json) -> bool:
        return body.store and service.responses.put(
            key, id, StoredResponse(encode(response), encode(items + response["output"]))
        )

    pending = _pending(service, body, params, id)
    reply = ResponseReply(service, plan, pending, reader.tools.origins, store)
    return await reply.answer(stream, body.stream)


async def retrieve(service: Service, request: Request) -> Response:
    """A stored response."""
    stored = find(service.responses, caller(request), request.path_params["id"])
    return Response(stored.response, media_type="application/json")


async def delete(service: Service, request: Request) -> Response:
    """Forget a stored response."""
    id, key = request.path_params["id"], caller(request)
    find(service.responses, key, id)
    service.responses.delete(key, id)
    return json_response({"id": id, "object": "response", "deleted": True})


def _pending(service: Service, body: ResponsesBody, params: SamplingParams, id: str) -> Json:
    """The response before it has any output. It repeats the request's settings."""
    repeated = (
        *("instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"),
        *("text", "reasoning", "truncation", "metadata", "user", "store", "previous_response_id"),
    )
    return {
        "id": id,
        "object": "response",
        "created_at": int(time.time()),
        "model": service.name,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "temperature": params.temperature,
        "top_p": params.top_p,
        **{name: getattr(body, name) for name in repeated},
    }


ROUTES = [
    Route(["POST"], ["/v1/responses"], respond, ResponsesBody, with_request=True),
    Route(["POST"], ["/v1/responses/input_tokens"], count_tokens, CountBody, with_request=True),
    Route(["GET"], ["/v1/responses/{id}"], retrieve, with_request=True),
    Route(["DELETE"], ["/v1/responses/{id}"], delete, with_request=True),
]
