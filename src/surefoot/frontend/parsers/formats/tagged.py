"""Arguments with a pair of tags around each key and each value, as GLM and MiniMax write them."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from surefoot.frontend.parsers.formats import bare
from surefoot.frontend.parsers.literals import quote
from surefoot.frontend.parsers.scanner import Reading, Scanner, Sink
from surefoot.frontend.parsers.tools import Tool, other_key, plain_keys
from surefoot.frontend.parsers.writer import Writer
from surefoot.frontend.structured.builder import ANY_TEXT, literal
from surefoot.frontend.structured.lenient import LenientSchema, Member
from surefoot.frontend.structured.schemas import Branch

NAME = re.compile(r'[^<>{"\n]*')  # Of a tool or a parameter.


@dataclass(frozen=True, kw_only=True)
class Tags:
    key: str
    key_end: str
    value: str = ""
    value_end: str
    end: str  # Of the call.
    gap: str = "\n"  # What a grammar puts before `key`, `value` and `end`.

    def read(self, text: Scanner, out: Writer, tool: Tool | None) -> Reading[None]:
        """Read the rest of a call, after its name."""
        yield from text.spaces()
        if (yield from text.sees("{")):  # A strict tool's grammar asks for a JSON object.
            text.drain()
            yield from text.json_value(out.arguments)
        else:
            out.arguments("{")
            schema, separator = (tool and tool.parameters) or {}, ""
            # If a key or a value breaks off, the object stays open, and never passes for a whole.
            while (yield from text.take(self.key)):
                if not (key := (yield from self._read_key(text))):
                    return
                text.drain()
                out.arguments(f"{separator}{quote(key)}: ")
                separator = ", "
                read = partial(self._read_value, text)
                if not (yield from bare.read_as_json(read, out.arguments, schema, key)):
                    return
            out.arguments("}")
        yield from text.spaces()
        if (yield from text.take(self.end)):
            text.drain()

    def grammar(self, lenient: LenientSchema, branch: Branch) -> str | None:
        builder = lenient.builder
        opening, closing = builder.text(self.gap + self.key), builder.text(self.gap + self.end)
        between = builder.text(self.key_end + (self.value and self.gap + self.value))

        def member(key: str | None, schema: Any) -> Member:
            branches = lenient.reader.branches(schema)
            if value := bare.closed_value(lenient, branches):
                value += f" {builder.text(self.value_end)}"
            else:
                length = bare.length_range(branches)
                value = builder.through(
                    self.value_end, f"/(?s:.{{{length}}})/" if length else ANY_TEXT
                )
            name = other_key(builder, branch) if key is None else literal(key)
            return Member(f"{name} {between} {value}", opening, closing)

        if not plain_keys(branch):
            return None
        return lenient.members(branch, member, empty=closing, opening=opening)

    def _read_key(self, text: Scanner) -> Reading[str]:
        """Read from a key up to its value, and return the key. Empty if it breaks off."""
        key = yield from text.run(NAME)
        if not (yield from text.take(self.key_end)):
            return ""
        if self.value:
            yield from text.spaces()
        return key.strip() if (yield from text.take(self.value)) else ""

    def _read_value(self, text: Scanner, sink: Sink) -> Reading[str | None]:
        """Returns its closing tag, which counts only if the call goes on. None if there is none."""
        while (yield from text.until(sink, self.value_end)):
            yield from text.spaces()
            if not (yield from text.peek()) or (yield from text.sees_any([self.key, self.end])):
                text.drain()
                return self.value_end
            sink(text.drain())
        return None
