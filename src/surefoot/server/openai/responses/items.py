"""The Responses API's input items, into a chat's messages."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.text.image_marks import ImageList
from surefoot.server.chat.conversation import (
    Call,
    CustomInvocation,
    Effort,
    Invocation,
    Message,
    Role,
    add_reply,
)
from surefoot.server.chat.entries import entries, image_content, other_content, pass_over
from surefoot.server.chat.tool_definitions import announce
from surefoot.server.constraints import Schema
from surefoot.server.http.bodies import convert
from surefoot.server.http.encoding import Json, encode
from surefoot.server.openai.responses.toolset import BUILT_IN, ToolSet, full_name

_TEXT_PARTS = {"input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"}
_BUILT_IN_CALLS = {f"{name}_call": name for name in BUILT_IN}
_RESULTS = {f"{name}_call_output" for name in ("function", "custom_tool", *BUILT_IN)}
_COMPACTIONS = {"compaction", "compaction_summary", "context_compaction", "compaction_trigger"}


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


class _Update(Struct):
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None


class _Part(Struct):
    text: str = ""
    refusal: str = ""


class _Image(Struct):
    image_url: str | None = None
    detail: str = "auto"


class _Item(Struct):
    """The fields of all the types of item that are served."""

    id: str = ""
    status: str = ""
    role: Role = "user"
    content: str | list[Json] = ""
    summary: list[Json] = []
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    input: str = ""
    output: str | list[Json] = ""
    arguments: Any = "{}"
    action: Json = {}
    operation: Json = {}
    tools: list[Json] = []
    execution: str = "client"
    current_time: str = ""


class ItemReader:
    """Reads one request's items, with the tools and the settings that they bring."""

    def __init__(
        self, tools: Sequence[Json], effort: Effort | None, format: TextFormat, images: ImageList
    ) -> None:
        self.images = images
        self.messages: list[Message] = []
        self.effort = effort
        self.format = format
        self.tools = ToolSet()
        self.tools.add(tools, "tools", listed=True)
        self._has_replied = False

    def read(self, items: Sequence[Json], path: str) -> None:
        for kind, fields, place in entries(items, path, "message"):
            self._read(kind, fields, place)
            self._has_replied |= bool(self.messages) and self.messages[-1].role == "assistant"

    def _read(self, kind: str, fields: Json, place: str) -> None:
        def item() -> _Item:
            return convert(fields, _Item, place)

        match kind:
            case "message" | "agent_message":  # The second is Codex's, from one agent to another.
                message = item()
                text = _text(message.content, f"{place}.content", self.images)
                if message.role == "assistant":
                    add_reply(self.messages, text)
                else:
                    self.messages.append(Message(message.role, text))
            case "reasoning":
                thought = item()
                if text := _text(
                    thought.content or thought.summary, f"{place}.content", self.images
                ):
                    add_reply(self.messages, reasoning=text)
            case "tool_search_call" | "tool_search_output" if fields.get("execution") == "server":
                pass_over("an item", kind)
            case _ if kind in ("function_call", "custom_tool_call", *_BUILT_IN_CALLS):
                add_reply(self.messages, calls=[_call(kind, item())])
            case _ if kind in _RESULTS:
                result = item()
                text = _result(kind, result, f"{place}.output", self.images)
                self.messages.append(
                    Message("tool", text, tool_call_id=result.call_id or result.id)
                )
            case "tool_search_output":
                found = item()
                text = announce(self.tools.add(found.tools, f"{place}.tools", listed=False))
                self.messages.append(
                    Message("tool", text or "No tool was found.", tool_call_id=found.call_id)
                )
            case "additional_tools":
                added = self.tools.add(item().tools, f"{place}.tools", listed=not self._has_replied)
                if added and self._has_replied:
                    self.messages.append(Message("system", announce(added)))
            case "current_time_reminder":
                self.messages.append(Message("system", f"The time is {item().current_time}."))
            case "configuration_update":
                self._update(fields, place)
            case _ if kind in _COMPACTIONS:
                cause = "this server can neither make nor read one. Send a summary as a message"
                raise InvalidRequest(f"`{place}` is a compaction, and {cause}.", place)
            case _:
                pass_over("an item", kind)

    def _update(self, fields: Json, place: str) -> None:
        if fields.get("tools"):
            cure = "send `tools`, or an item of type `additional_tools`"
            raise InvalidRequest(f"`{place}.tools` is not supported: {cure}.", f"{place}.tools")
        update = convert(fields, _Update, place)
        self.effort = (update.reasoning and update.reasoning.effort) or self.effort
        self.format = update.text.format if update.text else self.format


def _call(kind: str, item: _Item) -> Call:
    name = full_name(item.namespace, item.name)
    if kind == "custom_tool_call":
        return Call(id=item.call_id, custom=CustomInvocation(name, item.input))
    if kind == "function_call":
        return Call(id=item.call_id, function=Invocation(name, item.arguments))
    name = _BUILT_IN_CALLS[kind]
    arguments = getattr(item, BUILT_IN[name].arguments_key)
    return Call(id=item.call_id or item.id, function=Invocation(name, arguments))


def _result(kind: str, item: _Item, path: str, images: ImageList) -> str:
    if kind == "shell_call_output":  # Its parts are each command's stdout, stderr and outcome.
        return encode(item.output).decode()
    text = _text(item.output, path, images, in_result=True)
    return f"{item.status}\n{text}".strip() if kind == "apply_patch_call_output" else text


def _text(content: str | list[Json], path: str, images: ImageList, in_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for kind, fields, place in entries(content, path, "text"):
        if kind in _TEXT_PARTS:
            part = convert(fields, _Part, place)
            texts.append(part.text or part.refusal)
        elif kind == "input_image":
            url = convert(fields, _Image, place).image_url
            texts.append(image_content(url, place, in_result, images) or "")
        elif note := other_content(kind, place, in_result, images):
            texts.append(note)
    return "\n".join(texts)
