"""DeepSeek: each call has a pair of markers, and another pair holds them all.

In V3.1 a call is the tool's name, a separator and JSON. In V3 and R1 it is the word `function`,
the separator, the name, and JSON in a Markdown fence. One reader takes both.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from surefoot.frontend.parsers.formats.hermes import read_closing
from surefoot.frontend.parsers.scanner import Reading, Scanner
from surefoot.frontend.parsers.tools import Tool, ToolFormat
from surefoot.frontend.parsers.writer import Writer
from surefoot.frontend.text.markers import DEEPSEEK_FENCE, DEEPSEEK_MARKERS

CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = DEEPSEEK_MARKERS
_NAME = re.compile(r"[^<{`\n]*")


def _read(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    while (yield from text.until(out.content, CALLS)):
        calls = out.calls
        while name := (yield from _read_name(text)):
            text.drain()
            out.call(name)
            yield from text.json_value(out.arguments)
            yield from read_closing(text, out, "```")
            yield from read_closing(text, out, _CALL_END)
            out.content(text.drain())
        if out.calls > calls:
            yield from read_closing(text, out, _CALLS_END)
        out.content(text.drain())


def _read_name(text: Scanner) -> Reading[str]:
    """Read up to the next call's arguments, and return its name. Empty if there is no call."""
    yield from text.spaces()
    if not (yield from text.take(_CALL)):
        return ""
    name = yield from text.run(_NAME)
    if not (yield from text.take(_SEPARATOR)):
        return ""
    if name == "function":
        name = (yield from text.run(_NAME)) or name
    yield from text.spaces()
    yield from text.take(DEEPSEEK_FENCE)
    yield from text.spaces()
    return name.strip() if (yield from text.sees("{")) else ""


V3_1 = ToolFormat(
    read=_read,
    markers=DEEPSEEK_MARKERS,
    trigger=CALLS,
    head=_CALL,
    name=str,
    after_name=_SEPARATOR,
    around_json=("", _CALL_END),
    closing=_CALLS_END,
)

V3 = replace(
    V3_1,
    head=f"{_CALL}function{_SEPARATOR}",
    after_name=f"\n{DEEPSEEK_FENCE}\n",
    around_json=("", f"\n```{_CALL_END}"),
    separator="\n",
)
