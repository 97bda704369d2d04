"""Anthropic's turns, blocks and tools, into a chat's messages and tools."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from surefoot.frontend.text.image_marks import ImageList
from surefoot.server.chat.conversation import Call, Effort, Invocation, Message, add_reply
from surefoot.server.chat.entries import entries, image_content, other_content, pass_over
from surefoot.server.chat.tool_definitions import ChatTool, Function, announce, object_of
from surefoot.server.constraints import Schema
from surefoot.server.http.bodies import convert
from surefoot.server.http.encoding import Json

# Claude Code starts its system prompt with this line, and changes it between requests.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
# The tools that the client runs but Anthropic defines, by their type without its date.
_BUILT_IN = {
    "bash": (
        "Run a command in a bash shell that keeps its state, or restart that shell.",
        object_of([], command=_TEXT, restart={"type": "boolean"}),
    ),
    "text_editor": (
        "View a file or folder, create a file from file_text, replace the only occurrence of "
        "old_str with new_str, or insert insert_text after the line insert_line.",
        object_of(
            ["command", "path"],
            command={"enum": ["view", "create", "str_replace", "insert"]},
            path=_TEXT,
            view_range={"type": "array", "items": _NUMBER},
            file_text=_TEXT,
            old_str=_TEXT,
            new_str=_TEXT,
            insert_line=_NUMBER,
            insert_text=_TEXT,
        ),
    ),
}


class TurnConfig(Struct):
    effort: Effort | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


class _Tool(Struct):
    name: str
    input_schema: Schema | None = None
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool = False


class _Text(Struct):
    text: str


class _Thinking(Struct):
    thinking: str


class _ToolUse(Struct):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[Json] = ""


class _ToolReference(Struct):
    tool_name: str


class _ChangedTool(Struct):
    type: str
    name: str = ""
    definition: Json | None = None


class _ToolChange(Struct):
    tool: _ChangedTool


class _Source(Struct):
    type: str
    data: str = ""
    content: str | list[Json] = ""


class _ImageSource(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""

    def as_url(self) -> str | None:
        return {"base64": f"data:;base64,{self.data}", "url": self.url}.get(self.type)


class _Image(Struct):
    source: _ImageSource | None = None


class _Passage(Struct):
    """A document, a search result or the summary of a compaction."""

    source: str | _Source = ""
    title: str = ""
    context: str = ""
    content: str | list[Json] = ""


class TurnReader:
    """Reads one request. A deferred tool is described where a block first refers to it."""

    def __init__(self, tools: Sequence[Json], images: ImageList) -> None:
        self.images = images
        self.tools: dict[str, ChatTool] = {}
        self.effort: Effort | None = None
        self._undescribed: set[str] = set()
        self._removed: set[str] = set()
        self._messages: list[Message] = []
        self._define(tools, "tools")
        if any(str(tool.get("type")).startswith("tool_search") for tool in tools):
            self._undescribed.clear()  # That search is hosted, so list all tools at once.
        self.listed_tools = [t for t in self.tools.values() if t.name not in self._undescribed]

    def available_tools(self) -> list[str]:
        return [name for name in self.tools if name not in self._removed]

    def read(self, system: str | list[Json], turns: Sequence[Turn]) -> list[Message]:
        if instructions := _BILLING_HEADER.sub("", self._text(system, "system")):
            self._messages.append(Message("system", instructions))
        last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=0)
        for index, turn in enumerate(turns):
            self.effort = (turn.output_config and turn.output_config.effort) or self.effort
            if turn.clear_at != "next_user_message" or index >= last_user:
                self._read_turn(turn, f"messages[{index}].content")
        return self._messages

    def _read_turn(self, turn: Turn, path: str) -> None:
        blocks = [{"text": turn.content}] if isinstance(turn.content, str) else turn.content
        texts, thoughts, calls, results = [], [], [], []
        for kind, fields, place in entries(blocks, path, "text"):
            if kind == "thinking":
                thoughts.append(convert(fields, _Thinking, place).thinking)
            elif kind == "tool_use":
                use = convert(fields, _ToolUse, place)
                calls.append(Call(id=use.id, function=Invocation(use.name, use.input)))
            elif kind == "tool_result":
                result = convert(fields, _ToolResult, place)
                text = self._text(result.content, f"{place}.content", in_result=True)
                results.append(Message("tool", text, tool_call_id=result.tool_use_id))
            elif (part := self._part(kind, fields, place, in_result=False)) is not None:
                texts.append(part)
        self._messages += results
        text = "\n".join(texts)
        if turn.role == "assistant":
            add_reply(self._messages, text, "\n".join(thoughts), calls)
        elif text or (turn.role == "user" and not results):
            self._messages.append(Message(turn.role, text))

    def _text(self, content: str | list[Json], path: str, in_result: bool = False) -> str:
        if isinstance(content, str):
            return content
        parts = (self._part(*entry, in_result) for entry in entries(content, path, "text"))
        return "\n".join(part for part in parts if part is not None)

    def _part(self, kind: str, fields: Json, place: str, in_result: bool) -> str | None:
        match kind:
            case "text":
                return convert(fields, _Text, place).text
            case "image":
                source = convert(fields, _Image, place).source if self.images.placeholder else None
                return image_content(
                    source.as_url() if source else None, place, in_result, self.images
                )
            case "document" | "search_result" | "compaction":
                return self._passage(convert(fields, _Passage, place), place, in_result)
            case "tool_reference":
                return self._load(convert(fields, _ToolReference, place).tool_name)
            case "tool_addition":
                tool = convert(fields, _ToolChange, place).tool
                if not tool.definition:
                    return self._load(tool.name)
                self._define([tool.definition | {"defer_loading": True}], f"{place}.tool")
                return self._load(str(tool.definition.get("name")))
            case "tool_removal":
                self._removed.add(name := convert(fields, _ToolChange, place).tool.name)
                return f"You can no longer call the tool {name}." if name in self.tools else None
        return other_content(kind, place, in_result, self.images)

    def _passage(self, passage: _Passage, place: str, in_result: bool) -> str | None:
        source, content, path = passage.source, passage.content, f"{place}.content"
        if isinstance(source, _Source):
            if source.type not in ("text", "content"):
                return other_content("document", place, in_result, self.images)
            content, path = source.content or source.data, f"{place}.source.content"
            source = ""
        lines = passage.title, source, passage.context, self._text(content, path, in_result)
        return "\n".join(filter(None, lines))

    def _define(self, tools: Sequence[Json], path: str) -> None:
        for kind, fields, place in entries(tools, path, "custom"):
            built_in = _BUILT_IN.get(kind.rpartition("_")[0])
            if kind != "custom" and not built_in:
                pass_over("a tool", kind)
                continue
            tool = convert(fields, _Tool, place)
            description, schema = built_in or (tool.description, tool.input_schema)
            function = Function(tool.name, description, schema, tool.strict)
            self.tools[tool.name] = ChatTool(function=function)
            if tool.defer_loading:
                self._undescribed.add(tool.name)

    def _load(self, name: str) -> str | None:
        if name not in self.tools:
            return None
        self._removed.discard(name)
        if name not in self._undescribed:
            return f"You can now call the tool {name}."
        self._undescribed.remove(name)
        return announce([self.tools[name]])
