"""How an option is declared."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, get_args, get_origin

import msgspec


@dataclass(frozen=True)
class Option:
    """One option. Its name is its keyword, and with dashes its flag and its YAML key."""

    name: str
    metavar: str = ""
    help: str = ""
    _: KW_ONLY
    type: Any = str  # For the field of a config, `with_fields` fills in the type and the default.
    default: Any = None
    unset: str = ""  # What happens by default, in words, where the default value does not say.
    field_name: str = ""  # The config's field, if it is not called as the option is.

    # Other dialects' spellings.
    also: str = ""  # Other names and short flags, separated by spaces.
    values: Mapping[Any, Any] = field(default_factory=dict)  # Other spellings of its values.
    keys: Mapping[str, str] = field(default_factory=dict)  # For JSON: the option behind each key.
    # Switches that set this option, each with the values that it gives when on and when off.
    switches: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)

    low: float = 1  # The range of a number.
    high: float = 2**31 - 1
    nonempty: bool = False
    secret: bool = False  # No message shows its value.
    repeats: bool = False  # The flag takes one value, and each use adds one to a list.
    json_list: bool = False  # Its values may also come as one JSON list.
    verbatim: bool = False  # Its JSON ends up in text, so an unquoted 1.10 must not become 1.1.

    no_effect: str = ""  # Why it has no effect here.
    no_effect_values: tuple[str, ...] = ()  # If there are any, only these values have no effect.
    missing: str = ""  # The feature that it asks for and that Surefoot lacks.
    off: tuple[str, ...] = ()  # The values that turn that off, besides false, zero and empty ones.

    @property
    def kind(self) -> Any:
        """The plain type of its value: bool (a switch), int, float, str, list or dict."""
        return _plain_type(self.type)

    @property
    def is_ignored(self) -> bool:
        return bool(self.no_effect and not self.no_effect_values)

    @property
    def is_supported(self) -> bool:
        return not (self.is_ignored or self.missing)

    @property
    def spellings(self) -> list[str]:
        return [self.name, *self.also.split(), *self.switches]


Groups = Mapping[str, list[Option]]  # By the titles under which --help and the docs show them.


def with_fields(config: type[msgspec.Struct], options: list[Option]) -> list[Option]:
    """The options, each with the type and the default of its field in `config`, if it has one."""
    fields = {each.name: each for each in msgspec.structs.fields(config)}

    def filled(option: Option) -> Option:
        if not (own := fields.get(option.field_name or option.name)):
            return option
        is_unset = own.default is msgspec.NODEFAULT or (option.unset and not own.default)
        default = None if is_unset else own.default
        return replace(option, type=own.type, default=default)

    return list(map(filled, options))


def ungrouped(groups: Groups) -> list[Option]:
    return [option for options in groups.values() for option in options]


def by_spelling(options: Iterable[Option]) -> dict[str, Option]:
    return {spelling: option for option in options for spelling in option.spellings}


def as_flag(spelling: str) -> str:
    return spelling if spelling.startswith("-") else "--" + spelling.replace("_", "-")


def _plain_type(hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (dict, list, tuple):
        return dict if origin is dict else list
    if origin is Literal:
        return type(arguments[0])
    return _plain_type(arguments[0]) if arguments else hint  # A union's first member.
