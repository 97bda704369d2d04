"""Reads what a JSON schema says of one value. It copes with any document, however wrong."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from surefoot.frontend.structured.limits import MAX_PROPERTIES

TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_STRUCTURE = {"properties", "items", "prefixItems", "enum", "const"}
_ANNOTATIONS = {"$ref", "allOf", "title", "description", "default", "examples"}


@dataclass(frozen=True)
class Branch:
    """One alternative of a schema, with its `$ref` and `allOf` merged in.

    It allows all that the alternative does, and may allow more.
    """

    keywords: dict[str, Any]
    parts: tuple[dict[str, Any], ...] = ()  # The schemas that were merged.

    @property
    def values(self) -> list[Any]:
        """The only values that it allows. Empty if it does not list them."""
        keywords = self.keywords
        return [keywords["const"]] if "const" in keywords else listed(keywords.get("enum"))

    @property
    def types(self) -> list[str]:
        """Empty if it names none."""
        named = [TYPES.get(type(value)) for value in self.values] or listed(self.get("type"))
        named = [*named, "null"] if named and self.get("nullable") is True else named
        return [name for name in TYPES.values() if name in named]

    @property
    def properties(self) -> dict[str, Any]:
        properties: dict[str, Any] = self.keywords.get("properties", {})
        return properties

    @property
    def required(self) -> list[str]:
        return list(dict.fromkeys(self.keywords.get("required", ())))

    def without_strings(self) -> "Branch":
        """For a branch that lists its values."""
        values = [value for value in self.values if not isinstance(value, str)]
        if len(values) == len(self.values):
            return self
        keywords = {"enum": values + [None] * ("null" in self.types)}
        return Branch(keywords, (keywords,))

    def get(self, keyword: str) -> Any:
        return self.keywords.get(keyword)

    def count(self, keyword: str) -> int | None:
        value = self.get(keyword)
        return value if type(value) is int and 0 <= value < 2**31 else None


class SchemaReader:
    """`steps` bounds the work, at about one a subschema. Past it, any schema allows anything."""

    def __init__(self, root: Any, steps: int) -> None:
        self.root = root
        self.steps = steps

    def branches(self, schema: Any) -> list[Branch]:
        """The alternatives of a schema's `anyOf` or `oneOf`, or else the schema itself."""
        found: list[Branch] = []
        pending: list[tuple[Any, dict[str, Any]]] = [(schema, {})]
        seen: set[int] = set()
        for node, inherited in pending:
            branch = self._merge(node, inherited)
            options = listed(branch.get("anyOf")) or listed(branch.get("oneOf"))
            self.steps -= len(options)
            if self.steps < 0:
                return [Branch({})]
            if not options or _STRUCTURE & branch.keywords.keys():
                found.append(branch)
            elif id(options) not in seen:
                seen.add(id(options))
                kind = {"type": branch.get("type")} if branch.get("type") else {}
                pending += [(option, kind) for option in options]
        return found or [Branch({})]

    def _merge(self, schema: Any, inherited: dict[str, Any]) -> Branch:
        keywords, parts, pending, seen = dict(inherited), [], [schema], set()
        for node in pending:
            if self.steps < 0 or not isinstance(node, dict) or id(node) in seen:
                continue
            seen.add(id(node))
            more = [self._follow(node.get("$ref")), *listed(node.get("allOf"))]
            pending += more
            self.steps -= len(more) + len(node) // 16
            if node.keys() - _ANNOTATIONS:
                parts.append(node)
            for keyword, value in node.items():
                if keyword == "properties":
                    named = value if isinstance(value, dict) else {}
                    keywords.setdefault(keyword, {}).update(named)
                elif keyword == "required":
                    names = (name for name in listed(value) if isinstance(name, str))
                    keywords.setdefault(keyword, []).extend(names)
                else:
                    keywords[keyword] = value
                if isinstance(value, dict | list) and keyword not in ("$defs", "definitions"):
                    self.steps -= len(value) // 16
                elif isinstance(value, str) and keyword in ("$ref", "pattern", "format"):
                    self.steps -= len(value) // 256
        branch = Branch(keywords, tuple(parts))
        if len(branch.properties.keys() | branch.required) > MAX_PROPERTIES:
            return Branch({})
        return branch

    def _follow(self, reference: Any) -> Any:
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        node = self.root
        for step in unquote(reference).split("/", 100)[1:]:
            if isinstance(node, list) and step.isdecimal() and len(step) < 9:
                node = node[int(step)] if int(step) < len(node) else None
            else:
                key = step.replace("~1", "/").replace("~0", "~")
                node = node.get(key) if isinstance(node, dict) else None
        return node


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if isinstance(value, str) else []
