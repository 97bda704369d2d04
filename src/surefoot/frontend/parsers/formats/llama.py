"""Llama 3: the reply is `{"name": ..., "parameters": {...}}`, perhaps after `<|python_tag|>`."""

import re
from collections.abc import Mapping
from dataclasses import replace

from surefoot.frontend.parsers.scanner import Reading, Scanner
from surefoot.frontend.parsers.tools import Tool, ToolFormat, read_json_call
from surefoot.frontend.parsers.writer import Writer

TAG = "<|python_tag|>"
_BETWEEN_CALLS = re.compile(r"[\s;,]*")


def _read(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    yield from _read_calls(text, out, tools)
    while (yield from text.until(out.content, TAG)):
        text.drain()
        yield from _read_calls(text, out, tools)


def _read_without_tag(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    yield from _read_calls(text, out, tools)
    yield from text.until(out.content)


def _read_calls(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    yield from text.spaces()
    while (yield from read_json_call(text, out, tools)):
        out.content(text.drain())
        yield from text.run(_BETWEEN_CALLS)
        if not (yield from text.peek()):
            text.drain()
    out.content(text.drain())


LLAMA = ToolFormat(
    read=_read,
    markers=(TAG,),
    trigger=TAG,
    unmarked=r'[\s;,]*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*',
    head='{"name": ',
    after_name=', "parameters": ',
    around_json=("", "}"),
    separator="; ",
)

# For a model whose format is not known. It needs no marker, so any model can write it.
PLAIN_JSON = replace(
    LLAMA, read=_read_without_tag, markers=(), trigger="", after_name=', "arguments": '
)
