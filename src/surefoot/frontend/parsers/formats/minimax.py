"""MiniMax-M2: `<invoke name="f"><parameter name="key">value</parameter></invoke>` for each call.

One pair of `<minimax:tool_call>` tags holds them all.
"""

from collections.abc import Mapping

from surefoot.frontend.parsers.formats.hermes import read_closing
from surefoot.frontend.parsers.formats.tagged import NAME, Tags
from surefoot.frontend.parsers.scanner import Reading, Scanner
from surefoot.frontend.parsers.tools import Tool, ToolFormat
from surefoot.frontend.parsers.writer import Writer

_NAME_END = '">'


class Invokes:
    """Calls within the tag `outer`. The names of the inner tags start with `prefix`."""

    def __init__(self, outer: str, prefix: str = "") -> None:
        self.open, self._close = f"<{outer}>", f"</{outer}>"
        self._invoke = f'<{prefix}invoke name="'
        self._tags = Tags(
            key=f'<{prefix}parameter name="',
            key_end=_NAME_END,
            value_end=f"</{prefix}parameter>",
            end=f"</{prefix}invoke>",
        )

    def format(self) -> ToolFormat:
        return ToolFormat(
            read=self._read,
            markers=(self.open, self._close),
            trigger=self.open,
            head=f"\n{self._invoke}",
            name=lambda name: name + _NAME_END,
            around_json=("\n", f"\n{self._tags.end}"),
            native_arguments=self._tags.grammar,
            closing=f"\n{self._close}",
        )

    def read_calls(self, text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
        """Read what follows the outer tag's opening, through its closing."""
        calls = out.calls
        while name := (yield from self._read_name(text)):
            text.drain()
            out.call(name)
            yield from self._tags.read(text, out, tools.get(name))
            out.content(text.drain())
        if out.calls > calls:
            yield from read_closing(text, out, self._close)

    def _read(self, text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
        while (yield from text.until(out.content, self.open)):
            yield from self.read_calls(text, out, tools)
            out.content(text.drain())

    def _read_name(self, text: Scanner) -> Reading[str]:
        yield from text.spaces()
        if not (yield from text.take(self._invoke)):
            return ""
        name = yield from text.run(NAME)
        return name.strip() if (yield from text.take(_NAME_END)) else ""


MINIMAX = Invokes("minimax:tool_call").format()
