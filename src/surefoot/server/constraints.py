"""The many spellings of structured output, into the one constraint."""

from collections.abc import Mapping
from typing import Any

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.structured import StructuredOutputsParams

Schema = dict[str, Any]
Spellings = Mapping[str, Mapping[str, Any]]  # A request's field, and the constraint that it means.


def given(spellings: Spellings) -> dict[str, Mapping[str, Any]]:
    return {
        field: constraint
        for field, constraint in spellings.items()
        if any(value is not None for value in constraint.values())
    }


def one_constraint(spellings: Spellings) -> StructuredOutputsParams | None:
    constraints = given(spellings)
    if len(constraints) > 1:
        fields = " and ".join(f"`{field}`" for field in constraints)
        message = f"A request takes one constraint on its output, but this one sets {fields}."
        raise InvalidRequest(message, next(iter(constraints)))
    return next((StructuredOutputsParams(**fields) for fields in constraints.values()), None)


def constraint_spelling(spellings: Spellings) -> dict[str, str]:
    """For `Body.spelling`: an error about the constraint names the field that set it."""
    field = next(iter(given(spellings)), None)
    return {"structured_outputs": field, "response_format": field} if field else {}


def json_constraint(kind: str, schema: Any, param: str) -> dict[str, Any]:
    """Of OpenAI's formats `json_object` and `json_schema`. A schema binds under either."""
    if isinstance(schema, dict):
        return {"json": schema}
    if kind == "json_schema" or schema is not None:
        raise InvalidRequest(f"`{param}` must be a JSON schema, as an object.", param)
    return {"json_object": True}
