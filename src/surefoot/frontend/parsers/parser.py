"""The one parser of generated text, for streamed and unstreamed replies alike."""

from collections.abc import Mapping

from surefoot.frontend.parsers.channels import Channels
from surefoot.frontend.parsers.events import Content, Event, Reply
from surefoot.frontend.parsers.reasoning import Thinking
from surefoot.frontend.parsers.scanner import Reading, Scanner
from surefoot.frontend.parsers.tools import Tool, ToolFormat
from surefoot.frontend.parsers.writer import Writer


class ReplyParser:
    """Reads one reply. However its text is cut, the joined events are the same."""

    def __init__(
        self,
        thinking: Thinking | Channels | None,
        tool_format: ToolFormat | None,
        tools: Mapping[str, Tool],
    ) -> None:
        self._is_plain = not (thinking or tool_format)
        self._text = Scanner()
        free_text = {name for name, tool in tools.items() if tool.is_free_text}
        self._out = Writer(tool_format.new_id if tool_format else None, free_text)
        self._reading = _read(self._text, self._out, thinking, tool_format, tools)

    @property
    def calls(self) -> int:
        """How many calls have started."""
        return self._out.calls

    @property
    def has_cut_call(self) -> bool:
        """Whether the text was cut within the last call's arguments."""
        return self._out.has_cut_call

    def feed(self, text: str) -> list[Event]:
        if self._is_plain:
            return [Content(text)] if text else []
        self._text.extend(text)
        next(self._reading, None)
        return self._out.take_events()

    def finish(self, is_cut: bool = False) -> list[Event]:
        """End the text, and release what was held back. `is_cut` if the model did not end it."""
        if is_cut:
            self._out.cut()
        self._text.end()
        return self.feed("")

    def parse(self, text: str) -> Reply:
        return Reply.join(self.feed(text) + self.finish())


def _read(
    text: Scanner,
    out: Writer,
    thinking: Thinking | Channels | None,
    tool_format: ToolFormat | None,
    tools: Mapping[str, Tool],
) -> Reading[None]:
    if isinstance(thinking, Channels):
        yield from thinking.read(text, out, tools)
    elif thinking:
        yield from thinking.read(text, out)
    if tool_format and tool_format.read:
        yield from tool_format.read(text, out, tools)
    else:
        yield from text.until(out.content)
    out.finish()
