"""Anthropic's /v1/messages."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

from msgspec import Struct, field
from starlette.responses import Response

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.parsers import ReplyPlan, Tool
from surefoot.frontend.parsers.plan import ToolChoice
from surefoot.frontend.requests.outputs import CompletionOutput, RequestOutput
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
from surefoot.server.http.bodies import Body, parse_json
from surefoot.server.http.encoding import Json, json_response
from surefoot.server.http.errors import ApiError, anthropic_error
from surefoot.server.http.routes import Answer, Route
from surefoot.server.service import Service, new_id


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextPart] | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[TextPart | ThinkingBlock | ToolUseBlock | ToolResultBlock]

    def messages(self) -> Iterator[Message]:
        if isinstance(self.content, str):
            yield Message(self.role, self.content)
            return
        texts, thoughts, calls, results = [], [], [], []
        for block in self.content:
            match block:
                case TextPart():
                    texts.append(block)
                case ThinkingBlock(thinking):
                    thoughts.append(thinking)
                case ToolUseBlock(id, name, input):
                    calls.append(Call(id=id, function=Invocation(name, input)))
                case ToolResultBlock(id, content):
                    results.append(Message("tool", content or "", tool_call_id=id))
        yield from results
        if texts or thoughts or calls or not results:
            reasoning = "\n".join(thoughts) or None
            yield Message(self.role, texts or "", tool_calls=calls or None, reasoning=reasoning)


class ClientTool(Struct, tag="custom"):
    name: str
    input_schema: Schema
    description: str | None = None
    strict: bool | None = None

    def function(self) -> FunctionTool:
        return FunctionTool(Function(self.name, self.description, self.input_schema, self.strict))


class ToolPolicy(Struct):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return Tool(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Budget | None = None

    def budget(self) -> int:
        if self.type == "disabled":
            return 0
        return -1 if self.budget_tokens is None else self.budget_tokens

    def variables(self) -> dict[str, Any]:
        budget = {} if self.budget_tokens is None else {"thinking_budget": self.budget_tokens}
        return {"enable_thinking": self.type != "disabled", **budget}


class OutputFormat(Struct, tag="json_schema"):
    schema: Schema


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountBody(Body, kw_only=True):
    refused: ClassVar[Mapping[str, str]] = {
        "container": "this server runs no tools itself",
        "mcp_servers": "this server runs no tools itself",
        "output_format": "use `output_config.format`",
    }

    model: str
    messages: list[Turn]
    system: str | list[TextPart] = ""
    tools: Sequence[ClientTool] = ()
    tool_choice: ToolPolicy = field(default_factory=ToolPolicy)
    thinking: Thinking | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def conversation(self) -> Conversation:
        messages = [message for turn in self.messages for message in turn.messages()]
        if not messages:
            raise InvalidRequest("`messages` must hold at least one message.", "messages")
        last = messages[-1]
        variables = self.thinking.variables() if self.thinking else {}
        return Conversation(
            [Message("system", self.system), *messages] if self.system else messages,
            [tool.function() for tool in self.tools],
            self.tool_choice.choice(),
            not self.tool_choice.disable_parallel_tool_use,
            variables | self.chat_template_kwargs,
            # In this protocol, a last turn by the assistant is the start of the reply.
            continue_final_message=last.role == "assistant" and not last.tool_calls,
            effort=self.output_config.effort,
            thinking_budget=self.thinking.budget() if self.thinking else -1,
        )


class MessagesBody(CountBody, kw_only=True):
    max_tokens: int
    stream: bool = False
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    cache_salt: str | None = None

    def spelling(self) -> Mapping[str, str]:
        own = {"prompt": "messages", "stop": "stop_sequences"}
        own |= {"reasoning_effort": "output_config.effort", "thinking_token_budget": "thinking"}
        return own | constraint_spelling(self.constraints())

    def constraints(self) -> Spellings:
        format = self.output_config.format
        return {"output_config.format": {"json": format and format.schema}}


async def count_tokens(service: Service, body: CountBody) -> Response:
    """How many tokens a conversation's prompt has."""
    return json_response({"input_tokens": len(await service.tokenize(body.conversation()))})


async def messages(service: Service, body: MessagesBody) -> Answer:
    """Answer a conversation."""
    params = service.params(
        body.stream,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        seed=body.seed,
        structured_outputs=one_constraint(body.constraints()),
    )
    id = new_id("msg_")
    stream, plan = await service.converse(
        body.conversation(), params, id, cache_salt=body.cache_salt
    )
    return await _MessageReply(service, plan, id).answer(stream, body.stream)


class _MessageReply(BlockReply):
    def __init__(self, service: Service, plan: ReplyPlan, id: str) -> None:
        super().__init__(service, plan)
        self._id = id

    def began(self, output: RequestOutput) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message(output, 0)}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _block(block)}

    def grew(self, block: Block, text: str) -> Json:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, block: Block, whole: bool) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    async def result(self, output: RequestOutput, last: CompletionOutput) -> Json:
        message = self._message(output, last.num_tokens)
        if last.finish_reason == "length":
            return message | {"stop_reason": "max_tokens"}
        if any(block.kind == "call" for block in self.blocks):
            return message | {"stop_reason": "tool_use"}
        if isinstance(last.stop_reason, str):
            return message | {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        return message | {"stop_reason": "end_turn"}

    def ended(self, result: Json) -> Iterator[Json]:
        delta = {key: result[key] for key in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": delta, "usage": result["usage"]}
        yield {"type": "message_stop"}

    def failed(self, error: ApiError) -> Json:
        return anthropic_error(error)

    def _message(self, output: RequestOutput, generated: int) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.service.name,
            "content": [_block(block) for block in self.blocks],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                # Here, unlike in OpenAI's protocol, the input's counts add up to the prompt.
                "input_tokens": len(output.prompt_token_ids) - output.num_cached_tokens,
                "cache_read_input_tokens": output.num_cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": generated,
            },
        }


_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _block(block: Block) -> Json:
    match block.kind:
        case "thinking":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        case "text":
            return {"type": "text", "text": block.text}
        case "call":
            input = _input(block.text)
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": input}


def _input(arguments: str) -> Json:
    """The protocol needs an object, even if the model's arguments were cut short or malformed."""
    try:
        parsed = parse_json(arguments.encode() or b"{}")
    except InvalidRequest:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"invalid_json": arguments}


ROUTES = [
    Route(["POST"], ["/v1/messages"], messages, MessagesBody),
    Route(["POST"], ["/v1/messages/count_tokens"], count_tokens, CountBody),
]
