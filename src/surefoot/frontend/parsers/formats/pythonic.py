"""Llama 3.2, Llama 4 and others: `[f(a=1, b="x"), g()]`, perhaps after `<|python_start|>`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from surefoot.frontend.parsers.literals import quote, read_literal
from surefoot.frontend.parsers.scanner import Reading, Scanner
from surefoot.frontend.parsers.tools import Tool, ToolFormat, other_key, plain_keys
from surefoot.frontend.parsers.writer import Writer
from surefoot.frontend.structured.builder import literal
from surefoot.frontend.structured.lenient import LenientSchema, Member
from surefoot.frontend.structured.schemas import Branch
from surefoot.frontend.text.markers import LFM2_END, LFM2_START

START, END = "<|python_start|>", "<|python_end|>"
EXAMPLE = "[func_name1(params_name1="  # How these models' templates describe a call.
_NAME = re.compile(r"[^()\[\]<\n]*")
_KEY = re.compile(r"[\w.-]*")


def _read(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    yield from _read_lists(text, out, tools)
    yield from _read_marked(START, END, text, out, tools)


def _read_marked(
    start: str, end: str, text: Scanner, out: Writer, tools: Mapping[str, Tool]
) -> Reading[None]:
    """Read to the reply's end, with calls only after the marker `start`."""
    while marker := (yield from text.until(out.content, start, end)):
        text.drain()
        if marker == start:
            yield from _read_lists(text, out, tools)


def _read_lists(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    yield from text.spaces()
    while (yield from text.take("[")) and (yield from _read_list(text, out, tools)):
        yield from text.spaces()
    out.content(text.drain())


def _read_list(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[bool]:
    """Say whether it was a whole list of calls. Only a tool's name and a bracket start one."""
    while True:
        yield from text.spaces()
        name = yield from text.run(_NAME)
        if name not in tools or not (yield from text.take("(")):
            return False
        out.call(name)
        if not (yield from _read_arguments(text, out)):
            return False
        yield from text.spaces()
        yield from text.take(",")
        yield from text.spaces()
        if (yield from text.take("]")):
            text.drain()
            return True


def _read_arguments(text: Scanner, out: Writer) -> Reading[bool]:
    """If they break off, the object stays open, so that nobody takes a part for the whole."""
    text.drain()
    yield from text.spaces()
    if (yield from text.take("**")):
        yield from read_literal(text, out.arguments)
        text.drain()
        closing = ""
    else:
        out.arguments("{")
        separator, closing = "", "}"
        while key := (yield from text.run(_KEY)):
            yield from text.spaces()
            if not (yield from text.take("=")):
                return False
            out.arguments(f"{separator}{quote(key)}: ")
            separator = ", "
            is_whole = yield from read_literal(text, out.arguments)
            text.drain()
            if not is_whole:
                return False
            yield from text.spaces()
            yield from text.take(",")
            yield from text.spaces()
    if closed := (yield from text.take(")")):
        text.drain()
        out.arguments(closing)
    return closed


def _arguments(lenient: LenientSchema, branch: Branch) -> str | None:
    def member(key: str | None, schema: Any) -> Member:
        value = lenient.value(lenient.reader.branches(schema))
        spelt = other_key(lenient.builder, branch) if key is None else literal(key)
        return Member(f'{spelt} "=" {value}', '", "', '")"')

    return lenient.members(branch, member, empty='")"') if plain_keys(branch) else None


PYTHONIC = ToolFormat(
    read=_read,
    markers=(START, END),
    trigger=START,
    unmarked=r"\s*\[\s*",
    opening="[",
    name=lambda name: f"{name}(",
    around_json=("**", ")"),
    native_arguments=_arguments,
    separator=", ",
    closing="]",
)

# LFM2 and LFM2.5 write the same list, always between markers of their own.
LFM2 = replace(
    PYTHONIC,
    read=partial(_read_marked, LFM2_START, LFM2_END),
    markers=(LFM2_START, LFM2_END),
    trigger=LFM2_START,
    unmarked="",
    closing=f"]{LFM2_END}",
)
