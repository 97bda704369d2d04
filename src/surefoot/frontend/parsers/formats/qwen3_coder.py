"""Qwen3-Coder: `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`.

Values are bare text, so the tool's schema decides their types.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from surefoot.frontend.parsers.formats.hermes import HERMES, OPEN, read_closing
from surefoot.frontend.parsers.scanner import Reading, Scanner, Sink
from surefoot.frontend.parsers.tools import Tool, quote, read_json_call
from surefoot.frontend.parsers.writer import Writer

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"
_NAME = re.compile(r"[^<>\n]*")
# The template writes scalars as Python prints them.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def _read(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    # The model sometimes leaves out the outer tag.
    while marker := (yield from text.until(out.content, OPEN, FUNCTION)):
        yield from text.spaces()
        if marker == FUNCTION or (yield from text.take(FUNCTION)):
            name = yield from _read_name(text)
            if called := bool(name) and (marker == OPEN or name in tools):
                out.call(name)
                schema = tools[name].parameters if name in tools else None
                yield from _read_parameters(text, out, schema or {})
        else:
            called = yield from read_json_call(text, out)
        if called:
            yield from read_closing(text, out)
        out.content(text.drain())


def _read_name(text: Scanner) -> Reading[str]:
    name = yield from text.run(_NAME)
    return name.strip() if (yield from text.take(">")) else ""


def _read_parameters(text: Scanner, out: Writer, schema: dict[str, Any]) -> Reading[None]:
    out.arguments("{")
    separator = ""
    while True:
        text.drain()
        yield from text.spaces()
        if not (yield from text.take(PARAMETER)):
            if (yield from text.take(FUNCTION_END)):
                text.drain()
            break
        if not (key := (yield from _read_name(text))):
            break
        out.arguments(f"{separator}{quote(key)}: ")
        separator = ", "
        types = _types(_child(_child(schema, "properties"), key), schema)
        if types == {"string"}:
            out.arguments('"')
            closed = yield from _read_value(text, lambda piece: out.arguments(quote(piece)[1:-1]))
            out.arguments('"' if closed else "")
        else:
            pieces: list[str] = []
            closed = yield from _read_value(text, pieces.append)
            out.arguments(_to_json("".join(pieces), types))
        if not closed:
            return  # The object stays open, so that nobody takes half a value for a whole one.
    out.arguments("}")


def _read_value(text: Scanner, sink: Sink) -> Reading[bool]:
    """A closing tag ends the value only if the rest of a call follows it."""
    yield from text.take("\n")
    text.drain()
    while (yield from text.until(sink, "\n" + PARAMETER_END, PARAMETER_END)):
        # The last newline may belong to the next closing tag.
        while not (yield from text.sees("\n" + PARAMETER_END)):
            if not (space := (yield from text.peek())).isspace():
                break
            yield from text.take(space)
        for sequel in (PARAMETER, FUNCTION_END):
            if (yield from text.sees(sequel)) or not (yield from text.peek()):
                return True
        sink(text.drain())
    return False


def _child(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None


def _types(schema: Any, root: dict[str, Any]) -> set[str]:
    """The JSON types that a schema names. Empty if it names none."""
    types: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        node = pending.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        types.update(name for name in _listed(node.get("type")) if isinstance(name, str))
        values = [node["const"]] if "const" in node else _listed(node.get("enum"))
        types.update(_TYPE_NAMES.get(type(value), "string") for value in values)
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _listed(node.get(keyword))
        if isinstance(reference := node.get("$ref"), str):
            pending.append(reduce(_child, reference.split("/")[1:], root))
    return types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _to_json(text: str, types: set[str]) -> str:
    """The value as JSON. It is a string unless it spells another of the types."""
    spelt = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(spelt)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return quote(text)
    kind = _TYPE_NAMES[type(value)]
    fits = kind in types or (kind == "integer" and "number" in types)
    return spelt if kind != "string" and (fits or "string" not in types) else quote(text)


# Bare text cannot be held to a schema, so constrained calls are spelt as the other Qwens do.
QWEN3_CODER = replace(HERMES, read=_read, markers=(*HERMES.markers, FUNCTION_END, PARAMETER_END))
