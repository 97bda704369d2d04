"""The Responses API's tools, into the functions and custom tools that a model can call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta, Struct

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.parsers import Tool, ToolChoice
from surefoot.server.chat.entries import entries, pass_over
from surefoot.server.chat.tool_definitions import (
    ChatTool,
    Custom,
    Function,
    Grammar,
    InputFormat,
    object_of,
)
from surefoot.server.constraints import Schema
from surefoot.server.http.bodies import convert
from surefoot.server.http.encoding import Json


@dataclass(frozen=True)
class BuiltIn:
    """A tool that the client runs but OpenAI defines. Its calls are items of type NAME_call."""

    arguments_key: str  # Of such an item.
    description: str
    parameters: Schema
    defaults: Json = field(default_factory=dict)  # Required by clients, but not asked of the model.


_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
BUILT_IN = {
    "shell": BuiltIn("action", "Run shell commands.", object_of(["commands"], commands=_TEXTS)),
    "local_shell": BuiltIn(
        "action",
        "Run a program. The command is its name, then its arguments.",
        object_of(["command"], command=_TEXTS, working_directory=_TEXT),
        {"type": "exec", "env": {}},
    ),
    "apply_patch": BuiltIn(
        "operation",
        "Create, change or delete a file. Each line of the diff starts with + to add it, - to "
        "remove it, or a space to keep it. A line of @@ starts each change.",
        object_of(
            ["type", "path", "diff"],
            type={"enum": ["create_file", "update_file", "delete_file"]},
            path=_TEXT,
            diff=_TEXT,
        ),
    ),
    "tool_search": BuiltIn("arguments", "Find more tools.", object_of(["query"], query=_TEXT)),
}


@dataclass(frozen=True)
class Origin:
    """How the request defined a tool, which decides the item that a call to it becomes."""

    type: str
    name: str
    namespace: str = ""


class _Format(Struct):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Tool(Struct):
    name: str = ""
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: _Format | None = None
    defer_loading: bool = False
    execution: str = ""
    environment: Json | None = None


class _Namespace(Struct):
    name: Annotated[str, Meta(max_length=256)]  # Each of its tools repeats it.
    tools: list[Json]
    description: str = ""


class Choice(Struct, omit_defaults=True):
    type: str
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] | None = None
    tools: list["Choice"] | None = None


def full_name(namespace: str, name: str) -> str:
    """Templates know no namespaces, and some formats of calls take no dots."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class ToolSet:
    """The tools of one request, under the names by which the model calls them."""

    def __init__(self) -> None:
        self.tools: dict[str, ChatTool] = {}
        self.origins: dict[str, Origin] = {}
        self._listed: dict[str, ChatTool] = {}
        self._deferred: dict[str, ChatTool] = {}

    def listed(self) -> list[ChatTool]:
        """Those for the template. Deferred ones wait, if the client can search for them."""
        can_search = any(origin.type == "tool_search" for origin in self.origins.values())
        return list((self._listed if can_search else self._listed | self._deferred).values())

    def add(self, definitions: Sequence[Json], path: str, listed: bool) -> list[ChatTool]:
        added = []
        for tool, origin, is_deferred in _read(definitions, path):
            added.append(tool)
            self.tools[tool.name], self.origins[tool.name] = tool, origin
            if listed:
                (self._deferred if is_deferred else self._listed)[tool.name] = tool
        return added

    def choose(
        self, choice: Literal["none", "auto", "required"] | Choice
    ) -> tuple[ToolChoice, list[str] | None]:
        """The choice, and the names that it allows if it does not allow all."""
        if isinstance(choice, str):
            return choice, None
        if choice.type != "allowed_tools":
            if name := self._named(choice):
                return Tool(name), None
            message = f"tool_choice demands {choice.type[:60]!r}, which this server cannot run."
            raise InvalidRequest(message, "tool_choice")
        allowed = choice.tools or []
        namespaces = {each.name for each in allowed if each.type == "namespace"}
        names = [name for name, origin in self.origins.items() if origin.namespace in namespaces]
        return choice.mode or "auto", [*filter(None, map(self._named, allowed)), *names]

    def _named(self, choice: Choice) -> str | None:
        if choice.type in ("function", "custom"):
            return full_name(choice.namespace, choice.name)
        return choice.type if choice.type in BUILT_IN and choice.type in self.tools else None


def _read(
    definitions: Sequence[Json], path: str, namespace: str = "", preface: str = ""
) -> Iterator[tuple[ChatTool, Origin, bool]]:
    for kind, fields, place in entries(definitions, path, "function"):
        if kind == "namespace":
            group = convert(fields, _Namespace, place)
            yield from _read(group.tools, f"{place}.tools", group.name, group.description)
            continue
        given = convert(fields, _Tool, place) if kind in ("function", "custom", *BUILT_IN) else None
        if not given or _is_hosted(kind, given):
            pass_over("a tool", kind)
            continue
        if preface:  # A namespace's description is given once, with its first tool.
            given.description, preface = f"{preface}\n{given.description or ''}".strip(), ""
        tool = _translate(kind, given, full_name(namespace, given.name))
        yield tool, Origin(kind, given.name, namespace), given.defer_loading


def _is_hosted(kind: str, tool: _Tool) -> bool:
    if kind == "tool_search":
        return tool.execution != "client"
    return (tool.environment or {}).get("type") not in (None, "local")


def _translate(kind: str, tool: _Tool, name: str) -> ChatTool:
    if built_in := BUILT_IN.get(kind):
        description = tool.description or built_in.description
        return ChatTool(
            function=Function(kind, description, tool.parameters or built_in.parameters)
        )
    if kind == "function":
        return ChatTool(function=Function(name, tool.description, tool.parameters, tool.strict))
    format = tool.format or _Format()
    grammar = Grammar(format.syntax, format.definition) if format.type == "grammar" else None
    return ChatTool(custom=Custom(name, tool.description, InputFormat(format.type, grammar)))
