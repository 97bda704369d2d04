"""Qwen3-Coder: `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`.

Values are bare text, so the tool's schema decides their types.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from surefoot.frontend.parsers.formats.hermes import CLOSE, OPEN, read_closing
from surefoot.frontend.parsers.literals import escaping, quote, to_json
from surefoot.frontend.parsers.scanner import Reading, Scanner, Sink
from surefoot.frontend.parsers.tools import Tool, ToolFormat, other_key, plain_keys, read_json_call
from surefoot.frontend.parsers.writer import Writer
from surefoot.frontend.structured.builder import ANY_TEXT, GrammarBuilder, literal
from surefoot.frontend.structured.lenient import LenientSchema, Member
from surefoot.frontend.structured.schemas import TYPES, Branch, SchemaReader

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"
_NAME = re.compile(r"[^<>\n]*")
_STEPS = 1_000  # How many subschemas, roughly, are read to find a parameter's types.
_MAX_LENGTH = 256  # A larger minLength or maxLength is too slow to enforce on bare text.

# Where `_read_value` ends a value. In all but the first, the model left out a tag or a newline.
_ENDINGS = (
    r"/\n<\/parameter>/",
    r"/(\n|<\/parameter>\s*)<parameter=/",
    r"/<\/parameter>\s*<\/function>/",
    r"/<\/function>\s*<\/tool_call>/",
)


def _read(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    # The model sometimes leaves out the outer tag.
    while marker := (yield from text.until(out.content, OPEN, FUNCTION)):
        yield from text.spaces()
        if marker == FUNCTION or (yield from text.take(FUNCTION)):
            name = yield from _read_name(text)
            if called := bool(name) and (marker == OPEN or name in tools):
                text.drain()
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
    yield from text.spaces()
    if (yield from text.sees("{")):  # A strict tool's grammar asks for a JSON object.
        text.drain()
        yield from text.json_value(out.arguments)
        yield from _read_tag(text)
        return
    out.arguments("{")
    separator, tag = "", (yield from _read_tag(text))
    while tag == PARAMETER and (key := (yield from _read_name(text))):
        out.arguments(f"{separator}{quote(key)}: ")
        separator = ", "
        if (types := _types(schema, key)) == {"string"}:
            out.arguments('"')
            after = yield from _read_value(text, escaping(out.arguments))
            out.arguments("" if after is None else '"')
        else:
            pieces: list[str] = []
            after = yield from _read_value(text, pieces.append)
            out.arguments(_typed("".join(pieces), types))
        if after is None:
            return  # The object stays open, so that nobody takes half a value for a whole one.
        tag = after
    out.arguments("}")


def _read_tag(text: Scanner) -> Reading[str]:
    """Read the start of a parameter or the end of the function, if one comes next."""
    yield from text.spaces()
    if (yield from text.take(FUNCTION_END)):
        text.drain()
        return FUNCTION_END
    return PARAMETER if (yield from text.take(PARAMETER)) else ""


def _read_value(text: Scanner, sink: Sink) -> Reading[str | None]:
    """Read a value and return the tag after it. None if the text ends within the value.

    A closing tag counts only if the rest of a call follows it, and the model may leave it out.
    """
    if not (yield from text.sees("\n" + PARAMETER)):
        yield from text.take("\n")
    text.drain()
    own_line = ["\n" + tag for tag in (PARAMETER_END, FUNCTION_END, PARAMETER)]
    while marker := (yield from text.until(sink, *own_line, PARAMETER_END, FUNCTION_END)):
        if (tag := marker.strip()) == PARAMETER:
            return tag
        while (space := (yield from text.peek())).isspace():
            # If a newline and another tag follow, this tag was only part of the value.
            later = (
                [PARAMETER_END]
                if tag == PARAMETER_END
                else [PARAMETER_END, FUNCTION_END, PARAMETER]
            )
            if (yield from text.sees_any("\n" + each for each in later)):
                break
            yield from text.take(space)
        has_ended = not (yield from text.peek())
        if tag == FUNCTION_END and (has_ended or (yield from text.sees(CLOSE))):
            text.drain()
            return tag
        if tag == PARAMETER_END and (
            has_ended or (yield from text.sees_any([PARAMETER, FUNCTION_END]))
        ):
            text.drain()
            return (yield from _read_tag(text))
        sink(text.drain())
    return None


def _types(schema: dict[str, Any], key: str) -> set[str]:
    """The JSON types that a tool's schema names for a parameter."""
    reader = SchemaReader(schema, _STEPS)
    schemas = [
        each.properties.get(key, each.get("additionalProperties"))
        for each in reader.branches(schema)
    ]
    return {kind for one in schemas for branch in reader.branches(one) for kind in branch.types}


def _typed(text: str, types: set[str]) -> str:
    """The value as JSON. It is a string unless it spells another of the types."""
    if (spelt := to_json(text)) is None:
        return quote(text)
    kind = TYPES[type(json.loads(spelt))]
    fits = kind in types or (kind == "integer" and "number" in types)
    return spelt if kind != "string" and (fits or "string" not in types) else quote(text)


def _arguments(lenient: LenientSchema, branch: Branch) -> str | None:
    builder = lenient.builder
    next_parameter, call_end = literal(f"\n{PARAMETER}"), builder.text(f"\n{CLOSE}")
    closing = literal(f"\n{FUNCTION_END}") + f" {call_end}"

    def member(key: str | None, schema: Any) -> Member:
        head = f'{other_key(builder, branch) if key is None else literal(key)} ">"'
        if value := _restricted_value(lenient, lenient.reader.branches(schema)):
            return Member(f"{head} {value}", next_parameter, closing)
        closed, to_next, last, to_end = (_text_until(builder, ending) for ending in _ENDINGS)
        separator = f"({closed} {next_parameter} | {to_next})"
        return Member(head, separator, f"({closed} {closing} | {last} {call_end} | {to_end})")

    if not plain_keys(branch):
        return None
    return lenient.members(branch, member, empty=closing, opening=next_parameter)


def _restricted_value(lenient: LenientSchema, branches: list[Branch]) -> str | None:
    """An expression for a value and its closing tag. None if the value may be any text."""
    builder = lenient.builder
    if all(each.values or (each.types and "string" not in each.types) for each in branches):
        words = [value for each in branches for value in each.values if isinstance(value, str)]
        others = [each.without_strings() for each in branches if each.types != ["string"]]
        options = [builder.one_of(words)] if words else []
        options += [lenient.value(others)] if others else []
        return rf'"\n" ({" | ".join(options)}) "\n{PARAMETER_END}"'
    least, most = branches[0].count("minLength") or 0, branches[0].count("maxLength")
    most = None if most is None or most > _MAX_LENGTH else most
    if len(branches) > 1 or branches[0].types != ["string"] or (most is None and not least):
        return None
    length = f"{min(least, _MAX_LENGTH)}," if most is None else f"{min(least, most)},{most}"
    return _text_until(builder, _ENDINGS[0], rf"/\n(?s:.{{{length}}})/")


def _text_until(builder: GrammarBuilder, ending: str, text: str = ANY_TEXT) -> str:
    """A value that is bare text, up to the first of all endings, which must be this one."""
    goes_on = builder.terminal(f"{ANY_TEXT} ({' | '.join(_ENDINGS)}) /(?s:.+)/")
    return builder.terminal(rf"{text} {ending} & /\n(?s:.*)/ & ~{goes_on}")


QWEN3_CODER = ToolFormat(
    read=_read,
    markers=(OPEN, CLOSE, FUNCTION_END, PARAMETER_END),
    trigger=OPEN,
    name_trigger=FUNCTION,
    head=f"\n{FUNCTION}",
    name=lambda name: f"{name}>",
    around_json=("\n", f"\n{FUNCTION_END}\n{CLOSE}"),
    native_arguments=_arguments,
    separator=f"\n{OPEN}",
)
