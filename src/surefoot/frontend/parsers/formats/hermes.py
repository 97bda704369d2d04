"""Hermes and Qwen: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from collections.abc import Mapping

from surefoot.frontend.parsers.scanner import Reading, Scanner
from surefoot.frontend.parsers.tools import Tool, ToolFormat, read_json_call
from surefoot.frontend.parsers.writer import Writer
from surefoot.frontend.text.markers import HERMES_CLOSE, HERMES_OPEN

OPEN, CLOSE = HERMES_OPEN, HERMES_CLOSE


def read_closing(text: Scanner, out: Writer, tag: str = CLOSE) -> Reading[None]:
    """Read the closing tag, which a model may leave out."""
    out.content(text.drain())
    yield from text.spaces()
    if (yield from text.take(tag)):
        text.drain()


def _read(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    while (yield from text.until(out.content, OPEN)):
        yield from text.spaces()
        if (yield from read_json_call(text, out)):
            yield from read_closing(text, out)
        out.content(text.drain())


HERMES = ToolFormat(
    read=_read,
    markers=(OPEN, CLOSE),
    trigger=OPEN,
    head='\n{"name": ',
    after_name=', "arguments": ',
    around_json=("", f"}}\n{CLOSE}"),
    separator=f"\n{OPEN}",
)
