"""Nemotron Nano 2: `<TOOLCALL>[{"name": ..., "arguments": {...}}, ...]</TOOLCALL>`.

Nemotron 3 writes calls as Qwen3-Coder does.
"""

from collections.abc import Mapping

from surefoot.frontend.parsers.formats.hermes import read_closing
from surefoot.frontend.parsers.formats.mistral import read_list
from surefoot.frontend.parsers.scanner import Reading, Scanner
from surefoot.frontend.parsers.tools import Tool, ToolFormat
from surefoot.frontend.parsers.writer import Writer

OPEN, CLOSE = "<TOOLCALL>", "</TOOLCALL>"


def _read(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    while (yield from text.until(out.content, OPEN)):
        calls = out.calls
        yield from text.spaces()
        yield from read_list(text, out)
        if out.calls > calls:
            yield from read_closing(text, out, CLOSE)
        out.content(text.drain())


NEMOTRON = ToolFormat(
    read=_read,
    markers=(OPEN, CLOSE),
    trigger=OPEN,
    opening="[",
    head='{"name": ',
    after_name=', "arguments": ',
    around_json=("", "}"),
    separator=", ",
    closing=f"]{CLOSE}",
)
