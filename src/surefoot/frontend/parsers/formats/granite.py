"""Granite 3: `<|tool_call|>[{"name": ..., "arguments": {...}}, ...]`. Granite 4 is like Hermes."""

from collections.abc import Mapping

from surefoot.frontend.parsers.formats.hermes import OPEN
from surefoot.frontend.parsers.formats.mistral import read_list
from surefoot.frontend.parsers.scanner import Reading, Scanner
from surefoot.frontend.parsers.tools import Tool, ToolFormat
from surefoot.frontend.parsers.writer import Writer
from surefoot.frontend.text.fitting import GRANITE_CALLS


def _read(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    while (yield from text.until(out.content, GRANITE_CALLS, OPEN)):
        yield from text.spaces()
        yield from read_list(text, out)
        out.content(text.drain())


GRANITE = ToolFormat(
    read=_read,
    markers=(GRANITE_CALLS, OPEN),
    trigger=GRANITE_CALLS,
    other_trigger=OPEN,  # Granite 3.1 writes this, though its template asks for the other.
    opening="[",
    head='{"name": ',
    after_name=', "arguments": ',
    around_json=("", "}"),
    separator=", ",
    closing="]",
)
