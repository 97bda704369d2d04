"""Grammars for replies that call tools."""

from collections.abc import Sequence

from surefoot.frontend.parsers.tools import Tool, ToolFormat
from surefoot.frontend.structured.builder import ANY_TEXT, GrammarBuilder

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def only_calls(
    builder: GrammarBuilder, form: ToolFormat, tools: Sequence[Tool], several: bool, forced: bool
) -> str:
    """One call, or several. Unless calling is `forced`, only strict tools are held to a schema."""
    return f"{builder.text(form.trigger)} {_after_trigger(builder, form, tools, several, forced)}"


def text_or_calls(
    builder: GrammarBuilder, form: ToolFormat, tools: Sequence[Tool], several: bool
) -> str:
    """Free text, until the model starts a call."""
    trigger = builder.through(form.trigger, ANY_TEXT if form.follows_text else r"/\s*/")
    calls = f"{trigger} {_after_trigger(builder, form, tools, several, forced=False)}"
    if not form.follows_text and form.markers:
        calls = f"({builder.text(form.markers[0])})? {calls}"
    return f"{ANY_TEXT} | {calls}"


def _after_trigger(
    builder: GrammarBuilder, form: ToolFormat, tools: Sequence[Tool], several: bool, forced: bool
) -> str:
    def spell(tool: Tool) -> str:
        schema = (tool.parameters or _NO_ARGUMENTS) if forced or tool.strict else {}
        subject = f"The schema of the tool {tool.name[:80]!r}"
        arguments = builder.schema({"type": "object"} | schema, subject)
        return f"{builder.text(form.head(tool.name))} {arguments}"

    call = builder.rule(f"({' | '.join(map(spell, tools))}) {builder.text(form.tail)}")
    more = f"({builder.text(form.separator)} {call})*" if several else ""
    return f"{builder.text(form.opening)} {call} {more} {builder.text(form.closing)}"
