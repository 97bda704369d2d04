"""The least value of each type that a client's SDK lets a request hold."""

import types
from collections.abc import Mapping
from typing import Annotated, Literal, Required, Union, get_args, get_origin, get_type_hints

from typing_extensions import is_typeddict

_SCALARS = {str: "word", int: 1, float: 1.0, bool: False, object: {}}


def examples(kind):
    """One for each member of a union, with only its required fields and its type."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return [value for member in arguments for value in examples(member)]
    if origin in (Required, Annotated):
        return examples(arguments[0])
    if origin is Literal:
        return [arguments[0]]
    if origin:
        return [{} if issubclass(origin, Mapping) else examples(arguments[0])[:1]]
    if is_typeddict(kind):
        fields = get_type_hints(kind, include_extras=True).items()
        given = [(k, field) for k, field in fields if get_origin(field) is Required or k == "type"]
        return [{key: examples(field)[0] for key, field in given}]
    return [_SCALARS[kind]] if kind in _SCALARS else []
