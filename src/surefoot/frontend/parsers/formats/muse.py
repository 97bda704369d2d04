"""Muse Glimmer. A header is ` to=self` for thinking, ` to=user` for text, or ` to=f` for a call.

A call's body is in MiniMax's form, with the prefix `atem:` in each tag.
"""

import re
from collections.abc import Mapping

from surefoot.frontend.parsers.calls import CallGrammar
from surefoot.frontend.parsers.channels import COMMENTARY, MESSAGE, Channels
from surefoot.frontend.parsers.formats.minimax import Invokes
from surefoot.frontend.parsers.scanner import Reading, Scanner, Sink
from surefoot.frontend.parsers.tools import Tool
from surefoot.frontend.parsers.writer import Writer
from surefoot.frontend.structured.builder import GrammarBuilder

_INVOKES = Invokes("atem:function_calls", prefix="atem:")
_TO = " to="
_CHANNELS = ("self", "user", COMMENTARY)
_RECIPIENT = re.compile(r"to=([^\s<]+)")


def _read_call(
    header: str, text: Scanner, out: Writer, tools: Mapping[str, Tool]
) -> Reading[Sink | None]:
    """The body names the tool, since the recipient may have a namespace before the name."""
    recipient = _RECIPIENT.search(header)
    if not recipient or recipient[1] in _CHANNELS:
        return None
    calls = out.calls
    yield from text.spaces()
    if (yield from text.take(_INVOKES.open)):
        yield from _INVOKES.read_calls(text, out, tools)
    return out.content if out.calls > calls else None


def _call_grammar(builder: GrammarBuilder, calls: CallGrammar) -> str:
    names = builder.one_of(f"{name}.{name}" if name in _CHANNELS else name for name in calls.names)
    return f"{builder.text(_TO)} {names} {builder.text(MESSAGE)} {calls.only_calls()}"


MUSE = Channels(
    label=_TO,
    thought="self",
    answer="user",
    thought_header=re.compile(r"to=self(?![^\s<])"),
    end="<|eom|>",
    calls=_INVOKES.format(),
    parallel=True,
    read_call=_read_call,
    call_grammar=_call_grammar,
)
