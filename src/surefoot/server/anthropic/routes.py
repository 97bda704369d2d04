"""The bodies and handlers of /v1/messages."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from msgspec import Struct, field
from starlette.responses import Response

from surefoot.core.errors import InvalidRequest, PromptTooLong
from surefoot.frontend.parsers import Tool, ToolChoice
from surefoot.frontend.text.image_marks import ImageList
from surefoot.server.anthropic.reply import MessageReply
from surefoot.server.anthropic.turns import Turn, TurnReader
from surefoot.server.chat.conversation import Budget, Conversation, Effort
from surefoot.server.constraints import Schema, Spellings, constraint_spelling, one_constraint
from surefoot.server.http.bodies import Body
from surefoot.server.http.encoding import Json, json_response
from surefoot.server.http.errors import ApiError
from surefoot.server.http.routes import Answer, Route
from surefoot.server.service import Service, new_id


class ToolPolicy(Struct):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return Tool(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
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
        "compaction": "ask for a summary in a user's message",
        "thread": "send the whole conversation as `messages`",
    }

    model: str
    messages: list[Turn]
    system: str | list[Json] = ""
    tools: Sequence[Json] = ()
    tool_choice: ToolPolicy = field(default_factory=ToolPolicy)
    thinking: Thinking | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # The earlier name of `output_config.format`.
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def conversation(self, images: ImageList) -> Conversation:
        if not self.messages:
            raise InvalidRequest("`messages` must hold at least one message.", "messages")
        reader = TurnReader(self.tools, images)
        messages = reader.read(self.system, self.messages)
        # In this protocol, a last turn by the assistant is the start of the reply.
        is_begun = self.messages[-1].role == "assistant" and not messages[-1].tool_calls
        variables = self.thinking.variables() if self.thinking else {}
        return Conversation(
            messages,
            reader.listed_tools,
            self.tool_choice.choice(),
            not self.tool_choice.disable_parallel_tool_use,
            variables | self.chat_template_kwargs,
            continue_final_message=is_begun,
            effort=reader.effort or self.output_config.effort,
            thinking_budget=self.thinking.budget() if self.thinking else -1,
            deferred_tools=list(reader.tools.values()),
            allowed_tools=reader.available_tools(),
            images=images.sources,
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
        format = self.output_config.format or self.output_format
        return {"output_config.format": {"json": format and format.schema}}


async def count_tokens(service: Service, body: CountBody) -> Response:
    """How many tokens a conversation's prompt has."""
    conversation = await asyncio.to_thread(body.conversation, service.engine.image_list())
    return json_response({"input_tokens": len(await service.tokenize(conversation))})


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
    conversation = await asyncio.to_thread(body.conversation, service.engine.image_list())
    try:
        stream, plan = await service.converse(conversation, params, id, cache_salt=body.cache_salt)
    except PromptTooLong as error:  # Claude Code compacts only on Anthropic's wording.
        raise ApiError(400, f"prompt is too long. {error}") from None
    return await MessageReply(service, plan, id, body.max_tokens).answer(stream, body.stream)


ROUTES = [
    Route(["POST"], ["/v1/messages"], messages, MessagesBody),
    Route(["POST"], ["/v1/messages/count_tokens"], count_tokens, CountBody),
]
