"""/v1/chat/completions."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from msgspec import Struct, field, to_builtins

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.parsers import (
    Arguments,
    CallStart,
    Content,
    Event,
    Reasoning,
    Reply,
    ReplyParser,
    ReplyPlan,
    Tool,
    ToolCall,
    ToolChoice,
)
from surefoot.frontend.requests.outputs import CompletionOutput, RequestOutput
from surefoot.frontend.text.template import content_text
from surefoot.server.chat.conversation import (
    Budget,
    Conversation,
    Effort,
    ImagePart,
    Message,
    read_delta,
)
from surefoot.server.chat.tool_definitions import ChatTool, Custom, Function
from surefoot.server.http.encoding import Json
from surefoot.server.http.routes import Answer, Route
from surefoot.server.openai.envelope import Envelope, ending
from surefoot.server.openai.fields import GenerationBody
from surefoot.server.openai.logprobs import LogprobWriter, prompt_logprobs
from surefoot.server.service import Service


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[ChatTool]


class Choice(Struct):
    type: Literal["function", "custom", "allowed_tools"] = "function"
    function: Function | None = None
    custom: Custom | None = None
    allowed_tools: AllowedTools | None = None

    def resolve(self) -> tuple[ToolChoice, list[str] | None]:
        """The choice, and the names that it allows if it does not allow all."""
        if allowed := self.allowed_tools:
            return allowed.mode, [tool.name for tool in allowed.tools]
        if named := self.custom or self.function:
            return Tool(named.name), None
        param = f"tool_choice.{self.type}"
        raise InvalidRequest(f"`{param}` is missing.", param)


class ChatBody(GenerationBody, kw_only=True):
    refused: ClassVar[Mapping[str, str]] = {
        **GenerationBody.refused,
        "audio": "this server gives only text",
        "chat_template": "start the server with it instead",
        "documents": "pass them in `chat_template_kwargs`",
        "function_call": "use `tool_choice`",
        "functions": "use `tools`",
    }

    messages: list[Message]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    modalities: Sequence[Literal["text"]] = ()
    logprobs: bool = False
    top_logprobs: int | None = None

    tools: Sequence[ChatTool] = ()
    tool_choice: Literal["none", "auto", "required"] | Choice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    thinking_token_budget: Budget = -1
    separate_reasoning: bool = True
    include_reasoning: bool = True
    echo: bool = False

    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def spelling(self) -> Mapping[str, str]:
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        own = {"prompt": "messages", "logprobs": "top_logprobs", "max_tokens": limit}
        return {**super().spelling(), **own}

    def conversation(self) -> Conversation:
        given = self.tool_choice
        choice, allowed = (given, None) if isinstance(given, str) else given.resolve()
        return Conversation(
            self.messages,
            self.tools,
            choice,
            self.parallel_tool_calls,
            self.chat_template_kwargs,
            self.add_generation_prompt,
            self.continue_final_message,
            self.separate_reasoning,
            self.reasoning_effort,
            self.thinking_token_budget,
            allowed_tools=allowed,
        )

    def echoed(self) -> str:
        """As in vLLM, `echo` starts the reply with the last message, if that is the assistant's."""
        last = self.messages[-1]
        if not (self.echo and last.role == "assistant"):
            return ""
        if not isinstance(last.content, list):
            return last.content or ""
        return content_text([to_builtins(p) for p in last.content if not isinstance(p, ImagePart)])


async def chat(service: Service, body: ChatBody) -> Answer:
    """Answer a conversation."""
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    params = body.params(
        service,
        max_tokens=limit,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
    )
    id = body.reply_id("chatcmpl-")
    stream, plan = await service.converse(
        body.conversation(),
        params,
        id,
        add_special_tokens=body.add_special_tokens,
        cache_salt=body.cache_salt,
        priority=body.priority,
    )
    return await _ChatCompletion(service, body, id, plan).answer(stream)


class _ChatCompletion(Envelope):
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: ChatBody

    def __init__(self, service: Service, body: ChatBody, id: str, plan: ReplyPlan) -> None:
        super().__init__(service, body, id)
        self._plan = plan
        self._echoed = body.echoed()
        self._custom_calls: set[tuple[int, int]] = set()
        self._parsers: dict[int, ReplyParser] = {}
        self._writer = LogprobWriter(
            service.engine.tokenizer, body.top_logprobs or 0, body.tokens_as_ids(service)
        )

    def choice(self, output: RequestOutput, sample: CompletionOutput) -> Json:
        parser = self._plan.parser()
        reply = Reply.join(read_delta(parser, sample))
        message: Json = {"role": "assistant", "content": self._echoed + reply.content}
        if reply.reasoning and self._body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_call(call, call.arguments) for call in reply.tool_calls]
        choice = {"index": sample.index, "message": message}
        choice |= self._details(sample, parser)
        if self._body.return_token_ids:  # SGLang's names and place.
            choice["response_token_ids"] = sample.token_ids
            choice["prompt_token_ids"] = output.prompt_token_ids
        return choice

    def chunks(self, output: RequestOutput, delta: CompletionOutput, first: bool) -> list[Json]:
        chunks = []
        if first:
            opening = {
                "index": delta.index,
                "delta": {"role": "assistant", "content": self._echoed},
            }
            extras = {} if self._parsers else self.extras(output)
            chunks.append(
                {"choices": [opening | {"logprobs": None, "finish_reason": None}]} | extras
            )
            self._parsers[delta.index] = self._plan.parser()
        parser = self._parsers[delta.index]
        news = self._delta(read_delta(parser, delta), delta.index)
        if news or delta.finish_reason or self._body.logprobs or self._body.return_token_ids:
            choice = {"index": delta.index, "delta": news} | self._details(delta, parser)
            chunks.append({"choices": [choice]})
        return chunks

    def extras(self, output: RequestOutput) -> Json:
        extras: Json = {"prompt_logprobs": None}
        if self._body.return_token_ids:
            extras["prompt_token_ids"] = output.prompt_token_ids
        if (top := self._body.prompt_logprobs) is not None:
            extras["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs, top)
        return extras

    def _details(self, sample: CompletionOutput, parser: ReplyParser) -> Json:
        details = {"logprobs": None, **ending(sample)}
        if parser.calls and not parser.has_cut_call and sample.finish_reason == "stop":
            details["finish_reason"] = "tool_calls"
        if self._body.logprobs:
            details["logprobs"] = {"content": self._writer.for_chat(sample.logprobs)}
        if self._body.return_token_ids:
            details["token_ids"] = sample.token_ids
        return details

    def _delta(self, events: list[Event], choice: int) -> Json:
        delta: Json = {}
        calls: dict[int, Json] = {}  # Clients expect at most one entry for a call in a chunk.
        for event in events:
            match event:
                case Content(text):
                    delta["content"] = delta.get("content", "") + text
                case Reasoning(text) if self._body.include_reasoning:
                    text = delta.get("reasoning", "") + text
                    delta["reasoning"] = delta["reasoning_content"] = text
                case CallStart(index):
                    calls[index] = {"index": index} | _call(event, "")
                    if event.free_text:
                        self._custom_calls.add((choice, index))
                case Arguments(index, text):
                    kind, key = _CALL_KEYS[(choice, index) in self._custom_calls]
                    call = calls.setdefault(index, {"index": index, kind: {key: ""}})
                    call[kind][key] += text
        if calls:
            delta["tool_calls"] = list(calls.values())
        return delta


_CALL_KEYS = {False: ("function", "arguments"), True: ("custom", "input")}


def _call(call: CallStart | ToolCall, text: str) -> Json:
    kind, key = _CALL_KEYS[call.free_text]
    return {"id": call.id, "type": kind, kind: {"name": call.name, key: text}}


ROUTES = [Route(["POST"], ["/v1/chat/completions"], chat, ChatBody)]
