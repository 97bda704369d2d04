"""Values that are written as bare text, so that the tool's schema decides their types."""

import json
from collections.abc import Callable
from typing import Any

from surefoot.frontend.parsers.literals import escaping, quote, to_json
from surefoot.frontend.parsers.scanner import Reading, Sink
from surefoot.frontend.structured.lenient import LenientSchema
from surefoot.frontend.structured.schemas import TYPES, Branch, SchemaReader

_STEPS = 1_000  # How many subschemas, roughly, are read to find a parameter's types.
MAX_LENGTH = 256  # A larger minLength or maxLength is too slow to enforce on bare text.


def read_as_json(
    read: Callable[[Sink], Reading[str | None]], sink: Sink, schema: dict[str, Any], key: str
) -> Reading[str | None]:
    """Pass on a parameter's value. Returns what `read` does, which is None if the value breaks off.

    Only a string can be streamed. Any other type is known once the value is whole.
    """
    if (types := _types(schema, key)) == {"string"}:
        sink('"')
        after = yield from read(escaping(sink))
        sink("" if after is None else '"')
    else:
        pieces: list[str] = []
        after = yield from read(pieces.append)
        sink(_typed("".join(pieces), types))
    return after


def _types(schema: dict[str, Any], key: str) -> set[str]:
    """The JSON types that a tool's schema names for a parameter."""
    reader = SchemaReader(schema, _STEPS)
    schemas = [
        each.properties.get(key, each.get("additionalProperties"))
        for each in reader.branches(schema)
    ]
    return {kind for one in schemas for branch in reader.branches(one) for kind in branch.types}


def _typed(text: str, types: set[str]) -> str:
    """The value as JSON. It is a string unless it spells another of the types."""
    if (spelt := to_json(text)) is None:
        return quote(text)
    kind = TYPES[type(json.loads(spelt))]
    fits = kind in types or (kind == "integer" and "number" in types)
    return spelt if kind != "string" and (fits or "string" not in types) else quote(text)


def closed_value(lenient: LenientSchema, branches: list[Branch]) -> str | None:
    """An expression for a value whose strings the schema lists. None if it may be other strings."""
    if not all(each.values or (each.types and "string" not in each.types) for each in branches):
        return None
    words = [value for each in branches for value in each.values if isinstance(value, str)]
    others = [each.without_strings() for each in branches if each.types != ["string"]]
    options = [lenient.builder.one_of(words)] if words else []
    options += [lenient.value(others)] if others else []
    return f"({' | '.join(options)})"


def length_range(branches: list[Branch]) -> str | None:
    """The bounds of a value that must be a string, as between a regex's braces, if it has any."""
    least, most = branches[0].count("minLength") or 0, branches[0].count("maxLength")
    most = None if most is None or most > MAX_LENGTH else most
    if len(branches) > 1 or branches[0].types != ["string"] or (most is None and not least):
        return None
    return f"{min(least, MAX_LENGTH)}," if most is None else f"{min(least, most)},{most}"
