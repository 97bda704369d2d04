"""Gemma 4: `<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>`.

It is JSON without spaces, with bare keys, and with strings between markers, which have no escapes.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from surefoot.frontend.parsers.formats.bare import MAX_LENGTH
from surefoot.frontend.parsers.formats.hermes import read_closing
from surefoot.frontend.parsers.literals import escaping, quote, read_string
from surefoot.frontend.parsers.scanner import Reading, Scanner, Sink
from surefoot.frontend.parsers.tools import Tool, ToolFormat
from surefoot.frontend.parsers.writer import Writer
from surefoot.frontend.structured.builder import ANY_TEXT, literal
from surefoot.frontend.structured.lenient import LenientSchema, Member
from surefoot.frontend.structured.schemas import Branch

OPEN, CLOSE, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_HEAD = "call:"
_NAME = re.compile(r"[^{<\n]*")
_WORD = re.compile(r"[^:,{}\[\]<]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE_KEY = r'[^\s\x1c-\x1f:,{}\[\]<"]+( [^\s\x1c-\x1f:,{}\[\]<"]+)*'


def _read(text: Scanner, out: Writer, tools: Mapping[str, Tool]) -> Reading[None]:
    while (yield from text.until(out.content, OPEN)):
        yield from text.spaces()
        name = (yield from text.run(_NAME)).strip() if (yield from text.take(_HEAD)) else ""
        if name and (yield from text.sees("{")):
            out.call(name)
            yield from _read_arguments(text, out.arguments)
            text.drain()
            yield from read_closing(text, out, CLOSE)
        out.content(text.drain())


def _read_arguments(text: Scanner, sink: Sink) -> Reading[None]:
    """Pass on one object as JSON, which it may be already. If it breaks off, it stays open."""
    depth = 0
    while True:
        yield from text.spaces()
        character = yield from text.peek()
        if (yield from text.take(QUOTE)):
            sink('"')
            if (yield from text.until(escaping(sink), QUOTE)):
                sink('"')
        elif character in ("", "<"):
            return
        elif character == '"':
            sink('"')
            if (yield from read_string(text, escaping(sink))):
                sink('"')
        elif word := (yield from text.run(_WORD)).strip():
            if (yield from text.sees(":")):
                sink(quote(word))
            else:  # Some of the templates write null as Python does.
                sink("null" if word == "None" else word if _SCALAR.fullmatch(word) else quote(word))
        else:
            yield from text.next()
            sink(character + " " * (character in ",:"))
            depth += (character in "{[") - (character in "}]")
            if not depth:
                return


class _Schema(LenientSchema):
    """A key or a constant that has no spelling of this kind is written as in JSON."""

    comma = literal(",")

    def object(self, branch: Branch) -> str:
        def member(key: str | None, schema: Any) -> Member:
            if key is None:
                spelt = self.builder.terminal(
                    f"/{_BARE_KEY}/", [*branch.properties, *branch.required]
                )
            else:
                spelt = self._key(key)
            value = self.value(self.reader.branches(schema))
            return Member(f'{spelt} ":" {value}', self.comma, '"}"')

        return f'"{{" {self.members(branch, member, empty=literal("}"))}'

    def constants(self, values: Sequence[Any]) -> str:
        words, scalars, options = [], [], []
        for value in values:
            if isinstance(value, str) and QUOTE not in value:
                words.append(value)
            elif isinstance(value, list):
                options.append(self._joined("[", [self.constants([each]) for each in value], "]"))
            elif isinstance(value, dict):
                members = [f'{self._key(k)} ":" {self.constants([v])}' for k, v in value.items()]
                options.append(self._joined("{", members, "}"))
            else:
                scalars += ["null", "None"] if value is None else [json.dumps(value, default=str)]
        options += [self._quoted(self.builder.one_of(words))] if words else []
        options += [self.builder.one_of(scalars)] if scalars else []
        return f"({' | '.join(options)})"

    def string(self, branch: Branch) -> str:
        """Bare text is held to no pattern."""
        least, most = min(branch.count("minLength") or 0, MAX_LENGTH), branch.count("maxLength")
        count = f"{least},{'' if most is None or most > MAX_LENGTH else max(least, most)}"
        with_quote = self.builder.terminal(f"{ANY_TEXT} {literal(QUOTE)} {ANY_TEXT}")
        return self._quoted(self.builder.terminal(f"/(?s:.{{{count}}})/ & ~{with_quote}"))

    def _quoted(self, terminal: str) -> str:
        return f"{self.builder.text(QUOTE)} {self.builder.through(QUOTE, terminal)}"

    def _key(self, key: str) -> str:
        return self.builder.one_of([key if re.fullmatch(_BARE_KEY, key) else quote(key)])

    def _joined(self, opening: str, parts: list[str], closing: str) -> str:
        return f'"{opening}" {f" {self.comma} ".join(parts)} "{closing}"'


GEMMA4 = ToolFormat(
    read=_read,
    markers=(OPEN, CLOSE, QUOTE),
    trigger=OPEN,
    head=_HEAD,
    name=str,
    around_json=("", CLOSE),
    lenient_schema=_Schema,
    separator=OPEN,
)
