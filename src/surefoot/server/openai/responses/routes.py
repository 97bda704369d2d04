"""/v1/responses, without storage: each request brings its whole conversation."""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.parsers import ReplyPlan, Tool
from surefoot.frontend.requests.outputs import CompletionOutput, RequestOutput
from surefoot.frontend.requests.params import SamplingParams
from surefoot.server.blocks import Block, BlockReply
from surefoot.server.constraints import Schema, Spellings, constraint_spelling, one_constraint
from surefoot.server.conversation import (
    Budget,
    Call,
    Conversation,
    Effort,
    Function,
    FunctionTool,
    Invocation,
    Message,
    TextPart,
)
from surefoot.server.http.bodies import Body
from surefoot.server.http.encoding import Json
from surefoot.server.http.errors import ApiError, openai_error
from surefoot.server.http.routes import Answer, Route
from surefoot.server.service import Service, new_id


class Part(Struct, kw_only=True):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str = ""


class Item(Struct):
    """Any item of the input. It cannot be a tagged union, since a message may omit its type."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str = ""
    name: str | None = None
    arguments: str = "{}"
    output: str | list[Part] | None = None


class FlatTool(Function, tag="function"):
    pass


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Schema | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat = field(default_factory=lambda: TextFormat("text"))


class ReasoningOptions(Struct):
    effort: Effort | None = None


class ResponsesBody(Body, kw_only=True):
    refused: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(
            ("store", "previous_response_id", "conversation", "prompt", "background"),
            "this server stores nothing, so send the whole conversation as `input`",
        ),
        "top_logprobs": "/v1/chat/completions gives logprobs",
        "max_tool_calls": "this server runs no tools itself",
    }

    model: str = ""
    input: str | list[Item]
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    tools: Sequence[FlatTool] = ()
    tool_choice: Literal["none", "auto", "required"] | FlatTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = field(default_factory=TextOptions)
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    thinking_token_budget: Budget = -1
    truncation: Literal["disabled"] = "disabled"
    include: Sequence[Literal["reasoning.encrypted_content"]] = ()  # Reasoning comes in the clear.
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    cache_salt: str | None = None
    priority: int = 0
    metadata: dict[str, str] = field(default_factory=dict)
    user: str | None = None

    def spelling(self) -> Mapping[str, str]:
        own = {"prompt": "input", "messages": "input", "max_tokens": "max_output_tokens"}
        own["reasoning_effort"] = "reasoning.effort"
        return own | constraint_spelling(self.constraints())

    def constraints(self) -> Spellings:
        format = self.text.format
        if format.type != "json_schema":
            return {"text.format": {"json_object": format.type == "json_object" or None}}
        if format.schema is None:
            raise InvalidRequest("The type `json_schema` needs a schema.", "text.format.schema")
        return {"text.format": {"json": format.schema}}

    def conversation(self) -> Conversation:
        items = [Item(content=self.input)] if isinstance(self.input, str) else self.input
        system = [Message("system", self.instructions)] if self.instructions else []
        choice = self.tool_choice
        return Conversation(
            system + _messages(items),
            [
                FunctionTool(Function(t.name, t.description, t.parameters, t.strict))
                for t in self.tools
            ],
            choice if isinstance(choice, str) else Tool(choice.name),
            self.parallel_tool_calls,
            self.chat_template_kwargs,
            effort=self.reasoning.effort,
            thinking_budget=self.thinking_token_budget,
        )


def _messages(items: Sequence[Item]) -> list[Message]:
    """Thinking, text and calls are items in a row here, but one message in a chat."""
    messages: list[Message] = []

    def assistant(join_text: bool) -> Message:
        last = messages[-1] if messages else None
        if not last or last.role != "assistant" or (last.content and not join_text):
            messages.append(Message("assistant", ""))
        return messages[-1]

    for item in items:
        match item.type:
            case "message" if item.role == "assistant":
                assistant(join_text=False).content = _content(item.content)
            case "message":
                messages.append(Message(item.role, _content(item.content)))
            case "reasoning":
                parts = item.content or item.summary or ""
                thought = parts if isinstance(parts, str) else "\n".join(p.text for p in parts)
                assistant(join_text=False).reasoning = thought
            case "function_call":
                message = assistant(join_text=True)
                call = Call(id=item.call_id, function=Invocation(item.name or "", item.arguments))
                message.tool_calls = message.tool_calls or []
                message.tool_calls.append(call)
            case "function_call_output":
                messages.append(Message("tool", _content(item.output), tool_call_id=item.call_id))
    return messages


def _content(content: str | list[Part] | None) -> str | list[TextPart]:
    return [TextPart(part.text) for part in content] if isinstance(content, list) else content or ""


async def respond(service: Service, body: ResponsesBody) -> Answer:
    """Answer a conversation."""
    params = service.params(
        body.stream,
        max_tokens=body.max_output_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        seed=body.seed,
        structured_outputs=one_constraint(body.constraints()),
    )
    id = new_id("resp_")
    stream, plan = await service.converse(
        body.conversation(), params, id, cache_salt=body.cache_salt, priority=body.priority
    )
    reply = _ResponseReply(service, plan, _pending(service, body, params, id))
    return await reply.answer(stream, body.stream)


def _pending(service: Service, body: ResponsesBody, params: SamplingParams, id: str) -> Json:
    """The response before it has any output. It repeats the request's settings."""
    repeated = (
        *("instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"),
        *("text", "reasoning", "truncation", "metadata", "user"),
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
        "store": False,
        "previous_response_id": None,
        "temperature": params.temperature,
        "top_p": params.top_p,
        **{name: getattr(body, name) for name in repeated},
    }


_ITEM_PREFIXES = {"thinking": "rs_", "text": "msg_", "call": "fc_"}
_EVENT_PREFIXES = {
    "thinking": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class _ResponseReply(BlockReply):
    def __init__(self, service: Service, plan: ReplyPlan, pending: Json) -> None:
        super().__init__(service, plan)
        self._pending = pending
        self._items: list[Json] = []
        self._numbers = count()

    def frame(self, event: Json) -> bytes:
        return super().frame(event | {"sequence_number": next(self._numbers)})

    def began(self, output: RequestOutput) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._pending}
        yield {"type": "response.in_progress", "response": self._pending}

    def opened(self, block: Block) -> Iterator[Json]:
        item = _item(block, "in_progress", [])
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield _about(block, "response.content_part.added", part=_part(block))

    def grew(self, block: Block, text: str) -> Json:
        event = _about(block, f"{_EVENT_PREFIXES[block.kind]}.delta", delta=text)
        return event | {"logprobs": []} if block.kind == "text" else event

    def closed(self, block: Block, whole: bool) -> Iterator[Json]:
        done = f"{_EVENT_PREFIXES[block.kind]}.done"
        if block.kind == "call":
            yield _about(block, done, name=block.name, arguments=block.text)
        else:
            yield _about(block, done, text=block.text, logprobs=[])
            yield _about(block, "response.content_part.done", part=_part(block))
        item = _item(block, "completed" if whole else "incomplete", [_part(block)])
        self._items.append(item)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    async def result(self, output: RequestOutput, last: CompletionOutput) -> Json:
        thought = "".join(block.text for block in self.blocks if block.kind == "thinking")
        thought_tokens = len(await self.service.tokenize(thought, False)) if thought else 0
        prompt_tokens = len(output.prompt_token_ids)
        cut = last.finish_reason == "length"
        return self._pending | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": self._items,
            "usage": {
                "input_tokens": prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": output.num_cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": last.num_tokens,
                "output_tokens_details": {"reasoning_tokens": min(thought_tokens, last.num_tokens)},
                "total_tokens": prompt_tokens + last.num_tokens,
            },
        }

    def ended(self, result: Json) -> Iterator[Json]:
        yield {"type": f"response.{result['status']}", "response": result}

    def failed(self, error: ApiError) -> Json:
        # The protocol's event is flat, but the `openai` client raises only for a nested `error`.
        nested = openai_error(error)
        flat = {"code": nested["error"]["type"], "message": error.text, "param": error.param}
        return {"type": "error"} | flat | nested


def _item_id(block: Block) -> str:
    return _ITEM_PREFIXES[block.kind] + block.id


def _about(block: Block, event: str, **fields: Any) -> Json:
    place = {} if block.kind == "call" else {"content_index": 0}
    return {"type": event, "item_id": _item_id(block), "output_index": block.index} | place | fields


def _part(block: Block) -> Json:
    if block.kind == "thinking":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _item(block: Block, status: str, parts: list[Json]) -> Json:
    item = {"id": _item_id(block), "status": status}
    match block.kind:
        case "thinking":
            return {"type": "reasoning", **item, "summary": [], "content": parts}
        case "text":
            return {"type": "message", **item, "role": "assistant", "content": parts}
        case "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}


ROUTES = [Route(["POST"], ["/v1/responses"], respond, ResponsesBody)]
