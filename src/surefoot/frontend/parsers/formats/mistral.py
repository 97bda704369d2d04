"""Mistral: `[TOOL_CALLS]name[ARGS]{...}`, or the older `[TOOL_CALLS][{"name": ...}, ...]`."""

import re
from collections.abc import Mapping
from dataclasses import replace

from surefoot.frontend.parsers.formats.lists import list_format, read_list
from surefoot.frontend.parsers.scanner import Reading, Scanner
from surefoot.frontend.parsers.tools import Tool, ToolFormat
from surefoot.frontend.parsers.writer import Writer, random_id

CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_NAME = re.compile(r"[^\s\[{]*")


def _read(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    while (yield from text.until(out.content, CALLS)):
        yield from text.spaces()
        if name := (yield from text.run(_NAME)):
            yield from _read_named(text, out, name)
        elif not (yield from text.sees(CALLS)):
            yield from read_list(text, out)
        out.content(text.drain())


def _read_named(text: Scanner, out: Writer, name: str) -> Reading[None]:
    if (yield from text.take(CALL_ID)):
        yield from text.run(_NAME)
    announced = yield from text.take(ARGS)
    yield from text.spaces()
    has_arguments = yield from text.sees("{")
    if announced or has_arguments:
        text.drain()
        out.call(name)
        if has_arguments:
            yield from text.json_value(out.arguments)
        else:
            out.arguments("{}")


MISTRAL = ToolFormat(
    read=_read,
    markers=(CALLS, CALL_ID, ARGS),
    new_id=lambda: random_id(9),  # Mistral's templates refuse any other length.
    trigger=CALLS,
    name=str,
    after_name=ARGS,
    separator=CALLS,
)

MISTRAL_LIST = replace(
    list_format(CALLS), read=_read, markers=MISTRAL.markers, new_id=MISTRAL.new_id
)
