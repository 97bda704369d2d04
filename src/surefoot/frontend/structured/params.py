"""What a request may ask of the form of its text."""

from dataclasses import dataclass, fields
from typing import Any

from surefoot.core.errors import InvalidRequest


@dataclass(frozen=True)
class StructuredOutputsParams:
    """A constraint on the generated text. Exactly one field is set."""

    json: dict[str, Any] | str | None = None  # A JSON schema.
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # In Lark's syntax, or in GBNF.
    json_object: bool | None = None
    structural_tag: dict[str, Any] | str | None = None

    def __post_init__(self) -> None:
        names = [field.name for field in fields(self)]
        given = [name for name in names if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            raise InvalidRequest(
                f"Structured output takes exactly one of {', '.join(names)}, "
                f"but got {' and '.join(given) or 'none'}.",
                "structured_outputs",
            )


class Compiled(StructuredOutputsParams):
    """A constraint whose `grammar` has been serialized and validated already."""
