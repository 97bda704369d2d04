"""Tools, and what all the formats for calling them have in common."""

import json
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from surefoot.frontend.parsers.scanner import Reading, Scanner
from surefoot.frontend.parsers.writer import Writer, random_id
from surefoot.frontend.structured.params import StructuredOutputsParams

INPUT = "input"  # The one parameter of a free-text tool.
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

    read: Callable[[Scanner, Writer, Mapping[str, Tool]], Reading[None]]  # To the reply's end.
    markers: tuple[str, ...] = ()  # What `read` must see, even if they are special tokens.
    new_id: Callable[[], str] = lambda: f"call_{random_id(24)}"

    # Under a constraint, calls are spelt: trigger opening call (separator call)* closing,
    # where a call is: head(name) arguments tail.
    trigger: str
    opening: str = ""
    head: Callable[[str], str]
    tail: str = ""
    separator: str
    closing: str = ""
    follows_text: bool = True  # Otherwise a reply is either calls or text.


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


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
        return key  # With its quotes, it is no key that a call has.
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
