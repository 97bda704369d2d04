"""Calls as one JSON list after a marker: `[{"name": ..., "arguments": {...}}, ...]`.

Nemotron Nano 2 and Granite 3 write them so. Nemotron 3 is like Qwen3-Coder, Granite 4 like Hermes.
"""

from collections.abc import Mapping

from surefoot.frontend.parsers.formats.hermes import OPEN, read_closing
from surefoot.frontend.parsers.scanner import Reading, Scanner
from surefoot.frontend.parsers.tools import Tool, ToolFormat, read_json_call
from surefoot.frontend.parsers.writer import Writer
from surefoot.frontend.text.markers import GRANITE_CALLS


def read_list(text: Scanner, out: Writer) -> Reading[None]:
    yield from text.take("[")
    yield from text.spaces()
    while (yield from read_json_call(text, out)):
        out.content(text.drain())
        yield from text.spaces()
        if (yield from text.take("]")):
            text.drain()
            return
        yield from text.take(",")
        yield from text.spaces()


def list_format(trigger: str, other_trigger: str = "", end: str = "") -> ToolFormat:
    triggers = tuple(filter(None, [trigger, other_trigger]))

    def read(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
        while (yield from text.until(out.content, *triggers)):
            calls = out.calls
            yield from text.spaces()
            yield from read_list(text, out)
            if end and out.calls > calls:
                yield from read_closing(text, out, end)
            out.content(text.drain())

    return ToolFormat(
        read=read,
        markers=(*triggers, end) if end else triggers,
        trigger=trigger,
        other_trigger=other_trigger,
        opening="[",
        head='{"name": ',
        after_name=', "arguments": ',
        around_json=("", "}"),
        separator=", ",
        closing=f"]{end}",
    )


NEMOTRON = list_format("<TOOLCALL>", end="</TOOLCALL>")
# Granite 3.1 writes Hermes's marker, though its template asks for the other.
GRANITE = list_format(GRANITE_CALLS, other_trigger=OPEN)
