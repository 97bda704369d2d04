"""Qwen3-Coder: `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`.

Values are bare text, so the tool's schema decides their types. Seed-OSS has another outer tag, and
no newlines around a value.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from surefoot.frontend.parsers.formats import bare
from surefoot.frontend.parsers.formats.hermes import CLOSE, OPEN, read_closing
from surefoot.frontend.parsers.formats.tagged import Tags
from surefoot.frontend.parsers.literals import quote
from surefoot.frontend.parsers.scanner import Reading, Scanner, Sink
from surefoot.frontend.parsers.tools import Tool, ToolFormat, other_key, plain_keys, read_json_call
from surefoot.frontend.parsers.writer import Writer
from surefoot.frontend.structured.builder import ANY_TEXT, GrammarBuilder, literal
from surefoot.frontend.structured.lenient import LenientSchema, Member
from surefoot.frontend.structured.schemas import Branch

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"
_NAME = re.compile(r"[^<>\n]*")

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
    # If a key or a value breaks off, the object stays open, and never passes for a whole.
    while tag == PARAMETER:
        if not (key := (yield from _read_name(text))):
            return
        out.arguments(f"{separator}{quote(key)}: ")
        separator = ", "
        after = yield from bare.read_as_json(partial(_read_value, text), out.arguments, schema, key)
        if after is None:
            return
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
    if value := bare.closed_value(lenient, branches):
        return rf'"\n" {value} "\n{PARAMETER_END}"'
    if length := bare.length_range(branches):
        return _text_until(lenient.builder, _ENDINGS[0], rf"/\n(?s:.{{{length}}})/")
    return None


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

_SEED_OPEN, _SEED_CLOSE = "<seed:tool_call>", "</seed:tool_call>"
_SEED_END = f"{FUNCTION_END}\n{_SEED_CLOSE}"
_SEED_TAGS = Tags(key=PARAMETER, key_end=">", value_end=PARAMETER_END, end=FUNCTION_END)


def _read_seed(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    while (yield from text.until(out.content, _SEED_OPEN)):
        yield from text.spaces()
        if (yield from text.take(FUNCTION)) and (name := (yield from _read_name(text))):
            text.drain()
            out.call(name)
            yield from _SEED_TAGS.read(text, out, tools.get(name))
            yield from read_closing(text, out, _SEED_CLOSE)
        out.content(text.drain())


SEED_OSS = replace(
    QWEN3_CODER,
    read=_read_seed,
    markers=(_SEED_OPEN, _SEED_CLOSE),
    trigger=_SEED_OPEN,
    name_trigger="",
    around_json=("\n", f"\n{_SEED_END}"),
    native_arguments=replace(_SEED_TAGS, end=_SEED_END).grammar,
    separator=f"\n{_SEED_OPEN}",
)
