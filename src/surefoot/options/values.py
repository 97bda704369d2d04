"""Checks the values that a user gave for options, and converts them to the options' types."""

import difflib
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, get_args, get_origin

import msgspec

from surefoot.core.errors import ConfigError
from surefoot.options.option import Option

logger = logging.getLogger(__name__)

TRUTH = {"true": True, "yes": True, "on": True, "1": True}
TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_ALWAYS_OFF: tuple[object, ...] = (False, "", "0", "0.0", "[]", "{}", (), [], {})


class Unquoted(str):
    """Text from YAML or a dotted flag, which inside a JSON object may stand for a number, say."""


class Given(NamedTuple):
    """A value as the user gave it."""

    option: Option
    written: str  # The flag or keyword, for messages.
    value: Any


def did_you_mean(word: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """A hint, if `word` is within about two typing mistakes of a known word."""
    cutoff = max(0.75, 1 - 2 / max(len(word), 1))
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {spell(nearest[0])}?" if nearest else ""


def given_as(
    option: Option, spelling: str, written: str, value: Any, negated: bool = False
) -> Given:
    """Turns what a switch was given into the value that it sets."""
    if value is not None and (option.kind is bool or spelling in option.switches):
        if (is_on := TRUTH.get(str(value).lower())) is not None:
            on, off = option.switches.get(spelling, (True, False))
            value = on if is_on != negated else off
        elif not option.is_ignored:
            raise ConfigError(f"{written} must be true or false, not {value!r}.")
    return Given(option, written, value)


def check(given: Iterable[Given], options: Mapping[str, Option]) -> dict[str, Any]:
    """The checked values, by field. None leaves an option unset. Raises `ConfigError`."""
    checked: dict[str, Given] = {}
    notices = []
    for option, written, value in _with_keys_expanded(given, options):
        if value is None:
            continue
        if option.is_ignored:
            notices.append(f"{written} has no effect: {option.no_effect}.")
        elif value in option.no_effect_values:
            notices.append(f"{written} {value} has no effect: {option.no_effect}.")
        elif option.missing:
            if value not in _ALWAYS_OFF and str(value) not in option.off:
                raise ConfigError(
                    f"{written} is {value!r}, but Surefoot does not support {option.missing}."
                )
        elif (value := parse(option, written, value)) is not None:
            name = option.field_name or option.name
            first = checked.setdefault(name, Given(option, written, value))
            if first.value != value:
                raise ConfigError(
                    f"{first.written} and {written} are one setting, but were given as "
                    f"{first.value!r} and {value!r}."
                )
    for notice in notices:
        logger.warning(notice)
    return {name: each.value for name, each in checked.items()}


def _with_keys_expanded(given: Iterable[Given], options: Mapping[str, Option]) -> Iterable[Given]:
    for option, written, value in given:
        if not option.keys or value is None:
            yield Given(option, written, value)
            continue
        for key, item in as_object(written, value).items():
            if key not in option.keys:
                advice = did_you_mean(str(key), option.keys, repr)
                raise ConfigError(f"Unknown key {key!r} in {written}.{advice}")
            yield Given(options[option.keys[key]], f"{written}.{key}", item)


def parse(option: Option, written: str, value: Any) -> Any:
    """The value in the option's type. Any value may be given as text: "8", "32k" or JSON."""
    kind = option.kind
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, Unquoted) or (option.values and kind is str):
        value = str(value)  # A torch.dtype, for one, is known by its name.
    if isinstance(value, str | int) and (value := option.values.get(value, value)) is None:
        return None

    def refusal(expected: str) -> ConfigError:
        shown = "" if option.secret else f", not {value!r}"
        return ConfigError(f"{written} must be {expected}{shown}.")

    if kind is dict:
        value = as_object(written, value)
    try:
        if kind is dict:
            value = _typed(value, written, option.verbatim)
        elif kind is list:
            value = _as_list(value, option.json_list)
        elif kind is int and isinstance(value, str):
            value = _size(value)
        value = msgspec.convert(value, option.type, strict=False)
    except (ValueError, RecursionError):
        raise refusal(_expected(option)) from None
    if kind in (int, float) and not option.low <= value <= option.high:
        raise refusal(f"from {option.low} to {option.high}")
    if (option.nonempty and not value) or (kind is list and "" in value):
        raise refusal(_expected(option))
    return value


def as_object(written: str, value: Any) -> Mapping[str, Any]:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{written} must be a JSON object, but got {value!r}: {error}.") from None
    if not isinstance(value, Mapping):
        raise ConfigError(f"{written} must be a JSON object, not {value!r}.")
    return value


def _as_list(value: Any, json_list: bool) -> Any:
    items = value if isinstance(value, list) else [value]
    if json_list and len(items) == 1 and isinstance(items[0], str) and items[0].startswith("["):
        return json.loads(items[0])
    return [str(item) if isinstance(item, Unquoted) else item for item in items]


def _typed(value: Any, written: str, verbatim: bool) -> Any:
    """Reads the unquoted text within a JSON object: as JSON if it is that, or else as text."""
    if isinstance(value, Mapping):
        return {key: _typed(item, f"{written}.{key}", verbatim) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item, written, verbatim) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if value.lower() in ("true", "false"):
        return TRUTH[value.lower()]
    if value.lower() in ("yes", "no", "on", "off"):
        logger.warning("%s is the text %r. For a switch, write true or false.", written, value)
    try:
        parsed = json.loads(value)
    except ValueError:
        return str(value)
    return str(value) if verbatim and isinstance(parsed, float) and str(parsed) != value else parsed


def _size(text: str) -> int:
    """A whole number. As in vLLM, 32k is 32000 and 32K is 32768."""
    if match := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kmgKMG])", text):
        base = 1024 if match[2].isupper() else 1000
        return round(float(match[1]) * int(base ** ("kmg".index(match[2].lower()) + 1)))
    return int(text)


def _expected(option: Option) -> str:
    hints = (option.type, *get_args(option.type))
    if choices := [
        each for hint in hints if get_origin(hint) is Literal for each in get_args(hint)
    ]:
        return "one of " + ", ".join(choices)
    names = {int: "an integer", float: "a number", dict: "a JSON object"}
    names[list] = "one or more values, none of them empty"
    return names.get(option.kind, "text that is not empty" if option.nonempty else "text")
