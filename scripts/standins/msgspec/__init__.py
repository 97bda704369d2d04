"""Stands in for msgspec within one process. It neither serializes nor validates."""

import copy
import dataclasses
import functools
import types
import typing

from msgspec import structs

__all__ = ["Meta", "Struct", "ValidationError", "convert", "field", "structs"]

field = dataclasses.field


class ValidationError(ValueError):
    pass


class Meta:
    def __init__(self, **constraints):
        pass


class Struct:
    _frozen = False

    def __init_subclass__(cls, frozen=None, kw_only=False, **encoding_options):
        cls._frozen = cls._frozen if frozen is None else frozen
        for name, default in list(vars(cls).items()):
            if name in cls.__annotations__ and isinstance(default, list | dict | set):
                setattr(cls, name, field(default_factory=functools.partial(copy.copy, default)))
        dataclasses.dataclass(cls, frozen=cls._frozen, kw_only=kw_only)
        cls.__struct_fields__ = tuple(each.name for each in dataclasses.fields(cls))


def convert(value, hint, strict=True):
    """Builds the structs and tuples that `hint` names. All else is taken as it is."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return convert(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        options = [option for option in arguments if option is not types.NoneType]
        return convert(value, options[0]) if value is not None and len(options) == 1 else value
    if origin in (list, tuple):
        return origin(convert(item, arguments[0]) for item in value)
    if origin is dict:
        return {key: convert(item, arguments[1]) for key, item in value.items()}
    if isinstance(hint, type) and issubclass(hint, Struct):
        hints = typing.get_type_hints(hint)
        given = value.keys() & set(hint.__struct_fields__)
        return hint(**{name: convert(value[name], hints[name]) for name in given})
    return float(value) if hint is float else value
