"""The two kinds of tool that a model can call, into which each protocol's are translated."""

from collections.abc import Iterable
from typing import Literal, cast

from msgspec import Struct, field, to_builtins

from surefoot.frontend.parsers import Tool
from surefoot.server.constraints import Schema
from surefoot.server.http.encoding import Json, encode


class Function(Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Grammar(Struct):
    syntax: Literal["lark", "regex"]
    definition: str


class InputFormat(Struct):
    type: Literal["text", "grammar"] = "text"
    grammar: Grammar | None = None


class Custom(Struct):
    """A tool whose input is free text, or the text of a grammar."""

    name: str
    description: str | None = None
    format: InputFormat = field(default_factory=InputFormat)


class ChatTool(Struct, kw_only=True):
    """Not a tagged union, since many clients leave out the type of a function."""

    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    def __post_init__(self) -> None:
        if not (self.function or self.custom):
            raise ValueError(f"Object missing required field `{self.type}`")

    @property
    def name(self) -> str:
        return cast(Function | Custom, self.custom or self.function).name

    def for_template(self) -> Json:
        """Templates know only functions."""
        function = self.function
        if self.custom:
            description = self.custom.description or ""
            if grammar := self.custom.format.grammar:
                description += f"\nThe input follows this {grammar.syntax} grammar:\n"
                description += grammar.definition
            function = Function(self.name, description.strip(), self.for_parser().parameters)
        return {"type": "function", "function": to_builtins(function)}

    def for_parser(self) -> Tool:
        if self.custom and (grammar := self.custom.format.grammar):
            return Tool.free_text(self.name, grammar.syntax, grammar.definition)
        if self.custom or not self.function:
            return Tool.free_text(self.name)
        return Tool(self.name, self.function.parameters, bool(self.function.strict))


def announce(tools: Iterable[ChatTool]) -> str:
    """The text that makes tools known in the middle of a conversation."""
    definitions = (encode(tool.for_template()["function"]).decode() for tool in tools)
    return "\n".join(f"You can now call this tool: {definition}" for definition in definitions)


def object_of(required: Iterable[str], **properties: Schema) -> Schema:
    """The parameters of a vendor's built-in tool, which its requests do not spell out."""
    closed = {"required": list(required), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}
