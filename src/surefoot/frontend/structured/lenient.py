"""Grammars for the schemas of tools that are not strict.

Unlike llguidance's own, they take an object's keys in any order, as models write them, and they
pass over what cannot be enforced instead of refusing it.
"""

import json
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.structured.builder import GrammarBuilder, literal
from surefoot.frontend.structured.schemas import TYPES, Branch, SchemaReader, listed

_TRACKED_KEYS = 64  # A rule's parameter has this many bits.
_HEX = "[0-9a-fA-F]"
# One character, never half of a surrogate pair.
_UNICODE_ESCAPE = (
    rf"\\u([0-9a-cA-Ce-fE-F]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}"
)
_IN_DOUBLE_QUOTES = rf'[^"\\\x00-\x1f]|\\["\\\/bfnrt]|{_UNICODE_ESCAPE}'
_IN_SINGLE_QUOTES = (
    rf"[^'\\\x00-\x1f]|\\['\x22\\bfnrt]|{_UNICODE_ESCAPE}|\\x{_HEX}{{2}}|\\U000{_HEX}{{5}}"
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_SCALAR_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": _BOUNDS,
    "number": _BOUNDS,
}
_MAX_KEYWORD_CHARACTERS = 1_000
_MAX_TRIED = 500  # Distinct scalar schemas that one request may test-compile.


class Member(NamedTuple):
    """Expressions for a key with its value, and for what follows if another key does or none."""

    body: str
    separator: str
    closing: str


class LenientSchema:
    """With `python`, values may also be written as Python prints them.

    `tried` holds the scalar schemas that were test-compiled, for all the tools of a request.
    Another dialect of JSON replaces `comma`, `colon`, `object`, `constants` and `string`.
    """

    comma, colon = literal(", "), literal(": ")

    def __init__(
        self, builder: GrammarBuilder, reader: SchemaReader, python: bool, tried: set[str]
    ) -> None:
        self._tried = tried
        self.builder = builder
        self.reader = reader
        self._python = python
        # Rule names by the `id`s of their schemas. Keeping the branch keeps those ids unique.
        self._names: dict[tuple[Any, ...], tuple[str, Branch]] = {}
        self._undefined: deque[tuple[str, Branch]] = deque()

    def finish(self) -> None:
        """Define the rules that were named, outer ones first: the reader's steps may run out."""
        while self._undefined:
            name, branch = self._undefined.popleft()
            self.builder.define(name, self._spell(branch))

    def value(self, branches: Sequence[Branch]) -> str:
        """An expression for a value that fits one of the branches."""
        return f"({' | '.join(dict.fromkeys(map(self._name, branches)))})"

    def object(self, branch: Branch) -> str:
        def member(key: str | None, schema: Any) -> Member:
            if key is None:
                named = [*branch.properties, *branch.required]
                taken = [text for key in named for text in self._spellings(key)]
                spelt = self.builder.terminal(self._string(), except_for=taken)
            else:
                spelt = self.builder.one_of(self._spellings(key))
            value = self.value(self.reader.branches(schema))
            return Member(f"{spelt} {self.colon} {value}", self.comma, '"}"')

        return f'"{{" {self.members(branch, member, empty=literal("}"))}'

    def constants(self, values: Sequence[Any]) -> str:
        """An expression for one of these values."""
        return self.builder.one_of([text for each in values for text in self._spellings(each)])

    def string(self, branch: Branch) -> str:
        if not branch.get("pattern") and not branch.get("format"):
            return self._string(branch.count("minLength") or 0, branch.count("maxLength"))
        return self._scalar("string", branch)

    def members(
        self,
        branch: Branch,
        member: Callable[[str | None, Any], Member],
        empty: str,
        opening: str = "",
    ) -> str:
        """An object's keys and values, in any order, and then its end.

        `member` gets a key and its schema, or None for the keys that the schema does not name.
        """
        required, properties = branch.required, branch.properties
        optional = [key for key, schema in properties.items() if schema is not False]
        keys = list(dict.fromkeys(required + optional))
        other = True if branch.get("patternProperties") else branch.get("additionalProperties")
        members = [member(key, properties.get(key)) for key in keys]
        members += [] if other is False else [member(None, other)]
        if not members:
            return empty
        if keys:
            some = self._in_any_order(members, len(keys), len(required))
        else:
            body, separator, closing = members[0]
            some = f"({body} {separator})* {body} {closing}"
        return f"{opening} {some}" if required else f"({empty} | {opening} {some})"

    def _in_any_order(self, members: list[Member], named: int, required: int) -> str:
        """The rules' parameter has a bit for each key that was written. Required ones are first."""
        builder, tracked = self.builder, min(named, _TRACKED_KEYS)
        may_close = f"%if is_ones([0:{min(required, tracked)}])" if required else ""
        may_go_on = f"%if not(is_ones([0:{tracked}]))" if tracked == len(members) else ""
        name, options = builder.reserve(), []
        for bit, (body, separator, closing) in enumerate(members):
            rest = builder.rule(f"{closing} {may_close} | {separator} {name}::_ {may_go_on}", "::_")
            tracking = f"set_bit({bit}) %if bit_clear({bit})" if bit < tracked else "_"
            options.append(f"{body} {rest}::{tracking}")
        builder.define(name, " | ".join(options), "::_")
        return f"{name}::0x0"

    def _name(self, branch: Branch) -> str:
        """A rule is named before it is defined, so that schemas can be recursive."""
        key = (*map(id, branch.parts), *branch.types)
        if key not in self._names:
            self._names[key] = self.builder.reserve(), branch
            self._undefined.append(self._names[key])
        return self._names[key][0]

    def _spell(self, branch: Branch) -> str:
        if values := branch.values:
            return self.constants([*values, None] if "null" in branch.types else values)
        types = branch.types or (["object"] if branch.properties else TYPES.values())
        return " | ".join(self._of_type(kind, branch) for kind in types)

    def _of_type(self, kind: str, branch: Branch) -> str:
        match kind:
            case "object":
                return self.object(branch)
            case "array":
                return self._array(branch)
            case "boolean":
                return self.constants([True, False])
            case "null":
                return self.constants([None])
            case "string":
                return self.string(branch)
        return self._scalar(kind, branch)

    def _scalar(self, kind: str, branch: Branch) -> str:
        schema = {"type": kind}
        for key in _SCALAR_KEYWORDS[kind]:
            larger = schema | {key: branch.get(key)}
            if isinstance(larger[key], str | int | float) and self._is_enforceable(larger):
                schema = larger
        if schema == {"type": "string"}:
            return self._string()
        return self.builder.schema(schema, "A schema")

    def _is_enforceable(self, schema: dict[str, Any]) -> bool:
        text = json.dumps(schema)
        if len(text) <= _MAX_KEYWORD_CHARACTERS and len(self._tried) < _MAX_TRIED:
            self._tried.add(text)
        return text in self._tried and _compiles(text)

    def _array(self, branch: Branch) -> str:
        first, rest = listed(branch.get("prefixItems")), branch.get("items")
        if isinstance(rest, list):  # As drafts before 2020 write a tuple.
            first, rest = rest, branch.get("additionalItems")
        least, most = branch.count("minItems") or 0, branch.count("maxItems")
        if rest is False:
            most = len(first) if most is None else min(most, len(first))
        first = (first or [rest])[:most]
        least = least if most is None else min(least, most)
        item = f"({self.comma} {self.value(self.reader.branches(rest))})"
        fewest, further = max(least - len(first), 0), "" if most is None else most - len(first)
        items = "" if further == 0 else f"{item}{{{fewest},{further}}}"
        for index, schema in reversed(list(enumerate(first))):
            value = self.value(self.reader.branches(schema))
            items = self.builder.rule(f"{self.comma if index else ''} {value} {items}")
            items += "?" if index >= least else ""
        return f'"[" {items} "]"'

    def _string(self, least: int = 0, most: int | None = None) -> str:
        """Unlike llguidance's strings, these take every escape that JSON has."""
        count = f"{{{least},{'' if most is None else max(least, most)}}}"
        double, single = f'/"({_IN_DOUBLE_QUOTES}){count}"/', f"/'({_IN_SINGLE_QUOTES}){count}'/"
        return self.builder.terminal(f"{double} | {single}" if self._python else double)

    def _spellings(self, value: Any) -> list[str]:
        text = json.dumps(value, ensure_ascii=False, default=str)
        return [text, repr(value)] if self._python else [text]


@lru_cache(4096)
def _compiles(schema: str) -> bool:
    builder = GrammarBuilder({})
    try:
        builder.compile(builder.schema(schema, "A schema"))
    except InvalidRequest:
        return False
    return True
