"""Limits that bound the time and the stack which compiling a grammar can take."""

import json
import re
from typing import Any

from surefoot.core.errors import InvalidRequest

MAX_CHARACTERS = 1_000_000  # Of all of a request's schemas, choices and tags.
MAX_SOURCE_CHARACTERS = 100_000  # Of a grammar in Lark or GBNF.
MAX_PATTERN_CHARACTERS = 10_000
MAX_NESTING = 100  # Of JSON objects and arrays. llguidance reads no more than 128.
MAX_PROPERTIES = 500  # Of one object. The time grows faster than the square of this.
MAX_ALL_PROPERTIES = 10_000
MAX_REFERENCES = 5_000
MAX_RULES = 1_000
MAX_TOOLS = 1_000

_RULE = re.compile(r"^[ \t]*[?!]?[\w-]+[^:\n]{0,200}:", re.MULTILINE)


def check(amount: int, limit: int, subject: str, unit: str) -> None:
    if amount > limit:
        raise InvalidRequest(f"{subject} has more than {limit:,} {unit}, which is the limit.")


def read_json(value: Any, subject: str) -> Any:
    """A JSON document that is within the limits, from its text or its Python form."""
    if isinstance(value, str):
        check(len(value), MAX_CHARACTERS, subject, "characters")
        try:
            value = json.loads(value)
        except RecursionError:
            check(MAX_NESTING + 1, MAX_NESTING, subject, "levels of nesting")
        except ValueError as error:
            raise InvalidRequest(f"{subject} is not valid JSON: {error}.") from None
    check_documents([value], subject)
    return value


def check_source(text: str) -> None:
    """Check a grammar in Lark or GBNF, with the schemas that it embeds."""
    check(len(text), MAX_SOURCE_CHARACTERS, "The grammar", "characters")
    check(len(_RULE.findall(text)), MAX_RULES, "The grammar", "rules")
    schemas, end = [], 0
    for directive in re.finditer(r"%json\s*(?=\{)", text):
        if directive.start() >= end:
            try:
                schema, end = json.JSONDecoder().raw_decode(text, directive.end())
            except (ValueError, RecursionError):
                continue  # llguidance says what is wrong, unless it is in a comment or a string.
            schemas.append(schema)
    check_documents(schemas, "The grammar's JSON")


def check_documents(documents: list[Any], subject: str) -> None:
    """Check JSON documents, which share the limits."""
    values = references = properties = 0
    pending = [(document, 1) for document in documents]
    while pending:
        node, depth = pending.pop()
        if not isinstance(node, dict | list | tuple):
            continue
        values += len(node)
        check(depth, MAX_NESTING, subject, "levels of nesting")
        check(2 * values, MAX_CHARACTERS, subject, "characters")  # A value and its comma.
        if isinstance(node, dict):
            named = max(_size(node.get("properties")), _size(node.get("required")))
            properties += named
            references += "$ref" in node
            check(named, MAX_PROPERTIES, subject, "properties in one object")
            check(properties, MAX_ALL_PROPERTIES, subject, "properties")
            check(references, MAX_REFERENCES, subject, "references")
            if isinstance(pattern := node.get("pattern"), str):
                check(len(pattern), MAX_PATTERN_CHARACTERS, subject, "characters in a pattern")
            node = node.values()
        pending.extend((child, depth + 1) for child in node)


def _size(value: Any) -> int:
    return len(value) if isinstance(value, dict | list | tuple) else 0
