"""Grammars for replies that call tools."""

from collections.abc import Sequence
from typing import Any

from surefoot.frontend.parsers.tools import INPUT, Tool, ToolFormat
from surefoot.frontend.structured.builder import ANY_TEXT, GrammarBuilder, literal
from surefoot.frontend.structured.schemas import Branch, SchemaReader

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_STEPS = 40_000  # How many subschemas, roughly, are read for all of a request's tools.


class CallGrammar:
    """Without `enforce_all`, a tool that is not strict takes any arguments."""

    def __init__(
        self,
        builder: GrammarBuilder,
        form: ToolFormat,
        tools: Sequence[Tool],
        several: bool,
        enforce_all: bool,
    ) -> None:
        self._builder = builder
        self._form = form
        self.several = several
        self.names = list(dict.fromkeys(tool.name for tool in tools))
        self._tried: set[str] = set()
        self._any_arguments = self._lenient({}, steps=10)
        self._after_names = {}
        self._steps = _STEPS // len(tools)  # For each tool.
        for tool in {tool.name: tool for tool in tools}.values():
            arguments = self._arguments(tool, enforce_all)
            after_name = builder.rule(f"{builder.text(form.after_name)} {arguments}")
            self._after_names[form.name(tool.name)] = after_name
        self._from_name = self.from_name()

    def from_name(self, between: str = "") -> str:
        """One call from the tool's name on, with the expression `between` after that name."""
        options = (f"{literal(name)} {between} {rest}" for name, rest in self._after_names.items())
        return self._builder.rule(" | ".join(options))

    def only_calls(self) -> str:
        form, text = self._form, self._builder.text
        trigger = "" if form.unmarked else text(form.trigger)
        return f"{trigger} {text(form.opening + form.head)} {self._from_name} {self._rest()}"

    def text_or_calls(self) -> tuple[str, list[str]]:
        """Text that is free until a call opens, and the triggers that open one."""
        builder, form = self._builder, self._form
        openings, triggers = [], []
        for trigger in filter(None, [form.trigger, form.other_trigger]):
            head = builder.text(form.opening + form.head)
            openings.append(f"{builder.through(trigger)} {head} {self._from_name}")
            triggers.append(trigger)
        if form.name_trigger:
            openings.append(f"{builder.through(form.name_trigger)} {self._from_name}")
            triggers.append(form.name_trigger)
        if form.unmarked:  # Only a tool's name tells such a call from an answer.
            start = builder.terminal(f"/{form.unmarked}/")
            for name, rest in self._after_names.items():
                openings.append(f"{builder.rule(f'{start} {literal(name)}', '[lazy]')} {rest}")
                triggers.append(name)
        # Unless the format puts its calls in one list, each call has a trigger of its own.
        calls = f"({' | '.join(openings)}) {self._rest() if form.closing else ''}"
        return f"({calls})* {ANY_TEXT}" if self.several else f"{ANY_TEXT} | {calls}", triggers

    def _rest(self) -> str:
        """What follows the first call."""
        form, text = self._form, self._builder.text
        more = f"({text(form.separator + form.head)} {self._from_name})*" if self.several else ""
        return f"{more} {text(form.closing)}"

    def _arguments(self, tool: Tool, enforce_all: bool) -> str:
        builder, schema = self._builder, tool.parameters or _NO_ARGUMENTS
        if tool.grammar:
            text = builder.in_json_string(tool.grammar, f"The grammar of {_subject(tool)}")
            opening, closing = builder.text(f'{{"{INPUT}": "'), builder.text('"}')
            return self._around_json(f"{opening} {text} {closing}")
        if not tool.strict:
            return self._lenient(schema, self._steps) if enforce_all else self._any_arguments
        branches = SchemaReader(schema, self._steps).branches(schema)
        if any(branch.types != ["object"] for branch in branches):
            schema = {"type": "object"} | schema
        return self._around_json(builder.schema(schema, f"The schema of {_subject(tool)}"))

    def _lenient(self, schema: dict[str, Any], steps: int) -> str:
        reader, native = SchemaReader(schema, steps), self._form.native_arguments
        lenient = self._form.lenient_schema(self._builder, reader, native is not None, self._tried)

        def spell(branch: Branch) -> str:
            spelt = native(lenient, branch) if native else None
            return spelt or self._around_json(lenient.object(branch))

        arguments = self._builder.rule(" | ".join(map(spell, reader.branches(schema))))
        lenient.finish()
        return arguments

    def _around_json(self, arguments: str) -> str:
        before, after = map(self._builder.text, self._form.around_json)
        return f"{before} {arguments} {after}"


def _subject(tool: Tool) -> str:
    return f"the tool {tool.name[:80]!r}"
