"""Tools, and what all the formats for calling them have in common."""

import json
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from surefoot.frontend.parsers.literals import quote
from surefoot.frontend.parsers.scanner import Reading, Scanner
from surefoot.frontend.parsers.writer import Writer, random_id
from surefoot.frontend.structured.builder import GrammarBuilder
from surefoot.frontend.structured.lenient import LenientSchema
from surefoot.frontend.structured.params import StructuredOutputsParams
from surefoot.frontend.structured.schemas import Branch

INPUT = "input"  # The one parameter of a free-text tool.
_PLAIN_KEY = "[A-Za-z0-9_.-]+"
_ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None = None  # A JSON schema.
    strict: bool = False  # Whether the schema is enforced in full, or else refused.
    is_free_text: bool = False
    grammar: StructuredOutputsParams | None = None  # For the input of a free-text tool.

    @classmethod
    def free_text(
        cls, name: str, syntax: Literal["lark", "regex"] | None = None, definition: str = ""
    ) -> "Tool":
        """OpenAI's custom tool. Templates know only functions, so it is one of a single string."""
        parameters = {
            "type": "object",
            "properties": {INPUT: {"type": "string"}},
            "required": [INPUT],
            "additionalProperties": False,
        }
        grammar = None
        if syntax == "lark":
            grammar = StructuredOutputsParams(grammar=definition)
        elif syntax == "regex":
            grammar = StructuredOutputsParams(regex=definition)
        return cls(name, parameters, is_free_text=True, grammar=grammar)


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """How a family of models writes calls."""

    # Reads to the reply's end. A format within `Channels` needs none.
    read: Callable[[Scanner, Writer, Mapping[str, Tool]], Reading[None]] | None = None
    markers: tuple[str, ...] = ()  # What `read` must see, even if they are special tokens.
    new_id: Callable[[], str] = lambda: f"call_{random_id(24)}"

    # What opens calls in free text.
    trigger: str = ""  # A marker, anywhere.
    other_trigger: str = ""  # One that models write in its place.
    name_trigger: str = ""  # A marker that a tool's name follows directly.
    unmarked: str = ""  # A regex for what comes before a tool's name, at the start of the reply.

    # Under a constraint, calls are spelt: trigger opening call (separator call)* closing,
    # where a call is: head name(tool's name) after_name arguments.
    opening: str = ""
    head: str = ""
    name: Callable[[str], str] = quote
    after_name: str = ""
    around_json: tuple[str, str] = ("", "")  # Arguments are a JSON object between these two,
    # unless the tool is not strict and this returns an expression for the format's own spelling.
    native_arguments: Callable[[LenientSchema, Branch], str | None] | None = None
    lenient_schema: type[LenientSchema] = LenientSchema  # Spells values, if the tool is not strict.
    separator: str = ""
    closing: str = ""


def plain_keys(branch: Branch) -> bool:
    """Whether all keys can be written without quotes."""
    return all(re.fullmatch(_PLAIN_KEY, key) for key in [*branch.properties, *branch.required])


def other_key(builder: GrammarBuilder, branch: Branch) -> str:
    """An expression for a key without quotes that the schema does not name."""
    return builder.terminal(f"/{_PLAIN_KEY}/", [*branch.properties, *branch.required])


def read_json_call(
    text: Scanner, out: Writer, names: Container[str] | None = None
) -> Reading[bool]:
    """Read `{"name": ..., "arguments": ...}`, and say whether it was a call.

    Whatever is not understood stays in the scanner, to be drained. Where no marker announces a
    call, pass `names`: only an object with one of them, and with arguments, is a call then.
    """
    if not (yield from text.take("{")):
        return False
    name = arguments = None
    started = False
    while key := (yield from _read_key(text)):
        if key == "name" and name is None:
            name = _decode((yield from text.json_value()))
            if not (name and isinstance(name, str) and (names is None or name in names)):
                return False
        elif key in _ARGUMENT_KEYS and arguments is None:
            if started := bool(name and (yield from text.sees("{"))):
                assert name
                out.call(name)
                arguments = yield from text.json_value(out.arguments)
            else:
                arguments = yield from text.json_value()
        elif key in ("id", "type"):
            yield from text.json_value()
        else:
            return started
        yield from text.spaces()
        if started:
            text.drain()
        if not (yield from text.take(",")):
            break
    closed = yield from text.take("}")
    if closed and name and not started and (names is None or arguments):
        started = True
        out.call(name)
        out.arguments(_unwrap(arguments or "null"))
    if closed and started:
        text.drain()
    return started


def _read_key(text: Scanner) -> Reading[str | None]:
    yield from text.spaces()
    if not (yield from text.sees('"')):
        return None
    key = yield from text.json_value()
    yield from text.spaces()
    if not (yield from text.take(":")):
        return key  # Still in quotes, so the caller takes it for an unknown key.
    yield from text.spaces()
    return key[1:-1] or key


def _unwrap(arguments: str) -> str:
    """Some models write null for no arguments, or put the object's text into a string."""
    inner = _decode(arguments)
    if arguments == "null" or inner == "":
        return "{}"
    return inner if isinstance(inner, str) else arguments


def _decode(value: str) -> str | None:
    """The string that this JSON spells, if it spells one."""
    if not value.startswith('"'):
        return None
    try:
        decoded: str = json.loads(value, strict=False)
        decoded.encode()  # An escape may be a lone surrogate.
    except ValueError:
        return None
    return decoded
