"""gpt-oss's Harmony. A call is `<|channel|>commentary to=functions.f<|message|>{...}`.

The recipient may also come before the channel, and a content type may follow both. A reply has at
most one call, since `<|call|>` after it is an EOS.
"""

import re
from collections.abc import Mapping

from surefoot.frontend.parsers.calls import CallGrammar
from surefoot.frontend.parsers.channels import COMMENTARY, MESSAGE, Channels
from surefoot.frontend.parsers.scanner import Reading, Scanner, Sink
from surefoot.frontend.parsers.tools import Tool, ToolFormat
from surefoot.frontend.parsers.writer import Writer
from surefoot.frontend.structured.builder import GrammarBuilder
from surefoot.frontend.structured.lenient import LenientSchema
from surefoot.frontend.text.markers import HARMONY_CHANNEL

_CONSTRAIN, _END = "<|constrain|>", "<|end|>"
_RECIPIENT = re.compile(r"to=(functions\.)?([^\s<]+)")


def _read_call(
    header: str, text: Scanner, out: Writer, tools: Mapping[str, Tool]
) -> Reading[Sink | None]:
    recipient = _RECIPIENT.search(header)
    if not recipient or not (recipient[1] or recipient[2] in tools):
        return None
    out.call(recipient[2])
    yield from text.spaces()
    text.drain()
    if (yield from text.sees("{")):
        yield from text.json_value(out.arguments)
    elif not (yield from text.peek()) or (yield from text.sees(_END)):
        out.arguments("{}")
    else:
        return out.arguments
    return out.content


def _call_grammar(builder: GrammarBuilder, calls: CallGrammar) -> str:
    channel = f'({builder.text(HARMONY_CHANNEL)} ("{COMMENTARY}" | "analysis"))?'
    content_type = f'(" "? {builder.text(_CONSTRAIN)} "json" | " " ("json" | "code"))?'
    after_name = builder.rule(f"{channel} {content_type} {builder.text(MESSAGE)}")
    return f"{channel} {builder.text(' to=functions.')} {calls.from_name(after_name)}"


class _Schema(LenientSchema):
    """The model writes JSON without spaces, while its template shows earlier calls with them."""

    comma, colon = "/, ?/", "/: ?/"


HARMONY = Channels(
    label=HARMONY_CHANNEL,
    thought="analysis",
    answer="final",
    # What goes to a built-in tool, such as `browser.search`, is not for the user either.
    thought_header=re.compile(
        r"(?s)\A(?!.*(to=functions\.|<\|channel\|>final)).*(<\|channel\|>analysis(?![^\s<])|to=)"
    ),
    end=_END,
    calls=ToolFormat(markers=(HARMONY_CHANNEL, _CONSTRAIN), name=str, lenient_schema=_Schema),
    parallel=False,
    read_call=_read_call,
    call_grammar=_call_grammar,
)
