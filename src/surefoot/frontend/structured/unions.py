"""Rewrites a `oneOf` whose branches cannot overlap as an `anyOf`, which then means the same.

llguidance refuses a `oneOf` unless it can prove that itself, which it cannot for tagged unions.
"""

from collections.abc import Iterator
from copy import deepcopy
from itertools import product
from typing import Any

from surefoot.frontend.structured.schemas import Branch, SchemaReader, listed

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_IN_PLACE = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def rewrite_unions(schema: dict[str, Any], steps: int) -> tuple[dict[str, Any], int]:
    """The schema with `anyOf` for each `oneOf` whose branches cannot overlap, and the steps left.

    Once the steps are used up, the remaining unions stay as they are.
    """
    if not any("oneOf" in node for node in _subschemas(schema)):
        return schema, steps
    schema = deepcopy(schema)
    reader = SchemaReader(schema, steps)
    unions = [node for node in _subschemas(schema) if "oneOf" in node and "anyOf" not in node]
    for node in unions:
        # Beside this keyword, llguidance cannot follow a recursive reference.
        match node.pop("discriminator", None):
            case {"propertyName": str(tag)}:
                _require(tag, reader.branches(node))
    for node in unions:
        options = [reader.branches(option) for option in listed(node.get("oneOf"))]
        if options and all(
            _are_disjoint(first, second, reader)
            for index, option in enumerate(options)
            for earlier in options[:index]
            for first, second in product(earlier, option)
        ):
            node["anyOf"] = node.pop("oneOf")
    return schema, reader.steps


def _require(tag: str, branches: list[Branch]) -> None:
    """pydantic leaves a tag with a default optional, but cannot read a union without it."""
    for branch in branches:
        owner = next((part for part in branch.parts if "properties" in part), None)
        if owner and tag in branch.properties and tag not in branch.required:
            owner["required"] = [*listed(owner.get("required")), tag]


def _are_disjoint(first: Branch, second: Branch, reader: SchemaReader, nest: bool = True) -> bool:
    reader.steps -= 1 + len(first.values) * len(second.values)
    if reader.steps < 0:
        return False
    if first.values and second.values:
        return not any(value in second.values for value in first.values)
    kinds = [{"number" if t == "integer" else t for t in each.types} for each in (first, second)]
    if not all(kinds) or not (common := kinds[0] & kinds[1]):
        return all(kinds)
    if not nest or common != {"object"}:
        return False
    for key in first.required + second.required:
        values = (reader.branches(each.properties.get(key)) for each in (first, second))
        if all(_are_disjoint(one, other, reader, nest=False) for one, other in product(*values)):
            return True
    return False


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            yield node
            pending += (node[keyword] for keyword in _IN_PLACE if keyword in node)
            for keyword in _BY_NAME:
                if isinstance(node.get(keyword), dict):
                    pending += node[keyword].values()
