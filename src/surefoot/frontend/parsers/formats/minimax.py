"""MiniMax-M2: `<invoke name="f"><parameter name="key">value</parameter></invoke>` for each call.

One pair of `<minimax:tool_call>` tags holds them all.
"""

from collections.abc import Mapping

from surefoot.frontend.parsers.formats.hermes import read_closing
from surefoot.frontend.parsers.formats.tagged import NAME, Tags
from surefoot.frontend.parsers.scanner import Reading, Scanner
from surefoot.frontend.parsers.tools import Tool, ToolFormat
from surefoot.frontend.parsers.writer import Writer

OPEN, CLOSE = "<minimax:tool_call>", "</minimax:tool_call>"
_INVOKE, _NAME_END = '<invoke name="', '">'
_TAGS = Tags(key='<parameter name="', key_end=_NAME_END, value_end="</parameter>", end="</invoke>")


def _read(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    while (yield from text.until(out.content, OPEN)):
        calls = out.calls
        while name := (yield from _read_name(text)):
            text.drain()
            out.call(name)
            yield from _TAGS.read(text, out, tools.get(name))
            out.content(text.drain())
        if out.calls > calls:
            yield from read_closing(text, out, CLOSE)
        out.content(text.drain())


def _read_name(text: Scanner) -> Reading[str]:
    yield from text.spaces()
    if not (yield from text.take(_INVOKE)):
        return ""
    name = yield from text.run(NAME)
    return name.strip() if (yield from text.take(_NAME_END)) else ""


MINIMAX = ToolFormat(
    read=_read,
    markers=(OPEN, CLOSE),
    trigger=OPEN,
    head=f"\n{_INVOKE}",
    name=lambda name: name + _NAME_END,
    around_json=("\n", f"\n{_TAGS.end}"),
    native_arguments=_TAGS.grammar,
    separator="",
    closing=f"\n{CLOSE}",
)
