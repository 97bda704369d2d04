"""GLM: `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`.

GLM-4.5 and 4.6 put newlines between the parts, and later models do not.
"""

from collections.abc import Mapping
from dataclasses import replace

from surefoot.frontend.parsers.formats.hermes import CLOSE, OPEN
from surefoot.frontend.parsers.formats.tagged import NAME, Tags
from surefoot.frontend.parsers.scanner import Reading, Scanner
from surefoot.frontend.parsers.tools import Tool, ToolFormat
from surefoot.frontend.parsers.writer import Writer

KEY, KEY_END, VALUE, VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
_TAGS = Tags(key=KEY, key_end=KEY_END, value=VALUE, value_end=VALUE_END, end=CLOSE)


def _read(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    while (yield from text.until(out.content, OPEN)):
        yield from text.spaces()
        name = (yield from text.run(NAME)).strip()
        yield from text.spaces()
        if name in tools or (name and (yield from text.sees_any([KEY, CLOSE]))):
            text.drain()
            out.call(name)
            yield from _TAGS.read(text, out, tools.get(name))
        out.content(text.drain())


def _format(gap: str) -> ToolFormat:
    return ToolFormat(
        read=_read,
        markers=(OPEN, CLOSE, KEY, KEY_END, VALUE, VALUE_END),
        trigger=OPEN,
        name=str,
        around_json=(gap, gap + CLOSE),
        native_arguments=replace(_TAGS, gap=gap).grammar,
        separator=gap + OPEN,
    )


GLM45, GLM47 = _format("\n"), _format("")
