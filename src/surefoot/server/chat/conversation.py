"""The one form of a chat, into which each protocol's is translated.

Its messages and tools have the shape of OpenAI's chat completions, which chat templates read.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, to_builtins

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.parsers import Event, ReplyParser, Tool, ToolChoice
from surefoot.frontend.parsers.tools import INPUT
from surefoot.frontend.requests.outputs import CompletionOutput
from surefoot.frontend.text.template import Chat
from surefoot.server.chat.tool_definitions import ChatTool
from surefoot.server.config import ServerConfig

Role = Annotated[str, Meta(pattern=r"^[\w .-]{1,64}$")]  # Templates print it, so it has no markup.
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Budget = Annotated[int, Meta(ge=-1, le=2**31)]  # Of thinking, in tokens. -1 is no bound.


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    refusal: str


class ImageUrl(Struct):
    url: str
    detail: str | None = None  # It has no effect: the model's image processor decides the size.


class ImagePart(Struct, tag="image_url"):
    image_url: ImageUrl | str


class Invocation(Struct):
    name: str
    arguments: Any = "{}"  # An object, or its text.


class CustomInvocation(Struct):
    name: str
    input: str


class Call(Struct, kw_only=True):
    type: Literal["function", "custom"] = "function"
    id: str = ""
    function: Invocation | None = None
    custom: CustomInvocation | None = None

    def for_template(self) -> dict[str, Any]:
        """To a template, a custom tool is a function of one string."""
        custom = self.custom
        function = Invocation(custom.name, {INPUT: custom.input}) if custom else self.function
        return {"type": "function", "id": self.id, "function": to_builtins(function)}


class Message(Struct, omit_defaults=True):
    role: Role
    content: str | list[TextPart | RefusalPart | ImagePart] | None = None
    name: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    function_call: Invocation | None = None

    def for_template(self) -> dict[str, Any]:
        """Templates know no refusals, no custom calls, and not OpenAI's first form of a call."""
        message: dict[str, Any] = to_builtins(self)
        if self.role == "function":
            message["role"] = "tool"
        if self.refusal and not self.content:
            message["content"] = self.refusal
        if self.function_call:
            message["tool_calls"] = [Call(function=self.function_call).for_template()]
            del message["function_call"]
        elif self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message


def add_reply(
    messages: list[Message],
    text: str = "",
    reasoning: str = "",
    calls: Sequence[Call] = (),
) -> None:
    """Some protocols send a reply's thinking, text and calls apart. A chat has them as one."""
    last = messages[-1] if messages and messages[-1].role == "assistant" else None
    if not last or (last.content and not last.tool_calls and (text or reasoning)):
        messages.append(last := Message("assistant", []))
    if text and isinstance(last.content, list):
        last.content.append(TextPart(text))
    if reasoning:
        last.reasoning = f"{last.reasoning}\n{reasoning}" if last.reasoning else reasoning
    if calls:
        last.tool_calls = last.tool_calls or []
        last.tool_calls += calls


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[ChatTool] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    separate_reasoning: bool = True
    effort: Effort | None = None
    thinking_budget: int = -1
    # The next two never change the template's list of tools, which starts the cached prompt.
    deferred_tools: Sequence[ChatTool] = ()  # Callable, and described where a message loads them.
    allowed_tools: Collection[str] | None = None  # The names that this reply may call.
    images: Sequence[str] = ()  # The URLs of those that the messages' text has marks for.

    def chat(self, config: ServerConfig) -> Chat:
        variables = dict(config.default_chat_template_kwargs)
        if self.effort:
            variables |= {"reasoning_effort": self.effort, "enable_thinking": self.effort != "none"}
        return Chat(
            [message.for_template() for message in self.messages],
            [tool.for_template() for tool in self.tools],
            chat_template_kwargs={**variables, **self.variables},
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            describe_tools=not config.tool_call_parser,  # A named parser reads another form.
            images=self.images,
        )

    def has_images(self) -> bool:
        lists = (each.content for each in self.messages if isinstance(each.content, list))
        return bool(self.images) or any(ImagePart in map(type, parts) for parts in lists)

    def callable_tools(self) -> list[Tool]:
        tools = {tool.name: tool for tool in (*self.tools, *self.deferred_tools)}
        if self.allowed_tools is None:
            return [tool.for_parser() for tool in tools.values()]
        if unknown := set(self.allowed_tools) - tools.keys():
            message = f"tool_choice allows {min(unknown)[:80]!r}, which is not among the tools."
            raise InvalidRequest(message, "tool_choice")
        return [tools[name].for_parser() for name in dict.fromkeys(self.allowed_tools)]


def read_delta(parser: ReplyParser, delta: CompletionOutput) -> list[Event]:
    events = parser.feed(delta.text)
    is_cut = delta.finish_reason != "stop" or isinstance(delta.stop_reason, str)
    return events + parser.finish(is_cut) if delta.finish_reason else events
