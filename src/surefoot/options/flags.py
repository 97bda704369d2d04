"""Reads a command line and its `--config` file, in the dialects of vLLM and SGLang.

argparse cannot do this: it has no dotted keys, and it calls a prefix ambiguous even when all
the flags that it could mean are spellings of one option.
"""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from surefoot.core.errors import ConfigError
from surefoot.options.config_file import read_config
from surefoot.options.option import Option, as_flag
from surefoot.options.values import TRUTH, Given, Unquoted, as_object, did_you_mean, given_as

Options = Mapping[str, Option]  # By each of their spellings.


def read_flags(arguments: list[str], options: Options, positional: Option) -> list[Given]:
    """Each option's last value, not yet checked. Flags override the file."""
    given = _last_values(_from_arguments(deque(arguments), options, positional))
    if config := given.pop("config", None):
        given = _last_values([*_from_file(Path(config.value), options), *given.values()])
    return list(given.values())


def _last_values(given: Iterable[Given]) -> dict[str, Given]:
    """By option. JSON objects are merged, so a dotted key changes that key alone."""
    last: dict[str, Given] = {}
    for option, written, value in given:
        if value is None:
            continue
        if (earlier := last.get(option.name)) and option.kind is dict:
            value = _merged(as_object(earlier.written, earlier.value), as_object(written, value))
        last[option.name] = Given(option, written, value)
    return last


def _from_arguments(arguments: deque[str], options: Options, positional: Option) -> list[Given]:
    given: list[Given] = []
    bare: list[str] = []
    while arguments:
        argument = arguments.popleft()
        if argument == "--":
            bare += arguments
            break
        if not _is_flag(argument):
            bare.append(argument)
            continue
        written, has_value, value = argument.partition("=")
        flag, *keys = written.split(".")
        if flag not in options and flag[:2] in options:  # A one-letter flag with its value: -O3.
            written, flag, keys, has_value, value = flag[:2], flag[:2], [], "=", argument[2:]
        spelling, negated = _resolve(flag, options)
        option = options[spelling]
        taken = value if has_value else _take_value(written, spelling, option, arguments)
        if keys and option.kind is not dict and option.is_supported:
            raise ConfigError(f"{flag} takes no dotted keys, as in {written}.")
        if keys:
            taken = _nested(keys, taken)
        if option.repeats:
            earlier = [each.value for each in given if each.option is option] or [[]]
            taken = [*earlier[-1], taken]
        name = as_flag(f"no_{spelling}" if negated else spelling)
        given.append(given_as(option, spelling, name, taken, negated))
    return given + _positional(bare, positional, given)


def _positional(bare: list[str], option: Option, given: list[Given]) -> list[Given]:
    if not bare:
        return []
    if option.kind is list:
        return [Given(option, option.metavar, bare)]
    if len(bare) > 1:
        raise ConfigError(f"Unexpected argument {bare[1]!r}: name only one {option.name}.")
    for other in given:
        if other.option is option and other.value != bare[0]:
            raise ConfigError(f"Unexpected argument {bare[0]!r}: {other.written} is given too.")
    return [Given(option, option.metavar, bare[0])]


def _from_file(path: Path, options: Options) -> Iterator[Given]:
    seen = set()
    for line, key, value in read_config(path):
        try:
            spelling, negated = _resolve("--" + key.removeprefix("--"), options)
            option = options[spelling]
            if option.name == "config":
                raise ConfigError("A config file cannot name another.")
            if value == "":  # Say, an unset variable. An empty api-key must not open the server.
                raise ConfigError(f"{key} has no value. Give one, or write null.")
            given = given_as(option, spelling, as_flag(spelling), value, negated)
            if given.value is not None:
                if option.name in seen and not option.switches:
                    raise ConfigError(f"{key} is set twice.")
                seen.add(option.name)
                yield given
        except ConfigError as error:
            raise ConfigError(f"{path}, line {line}: {error}") from None


def _resolve(flag: str, options: Options) -> tuple[str, bool]:
    """The spelling that a flag or its prefix stands for, and whether `--no-` negates it."""
    known = {as_flag(spelling): (spelling, False) for spelling in options}
    for spelling, option in options.items():
        if _is_switch(spelling, option):
            known[as_flag(f"no_{spelling}")] = (spelling, True)
    dashed = flag.replace("_", "-")
    if dashed in known:
        return known[dashed]
    meanings: dict[object, str] = {}
    for name, (spelling, negated) in known.items():
        if name.startswith(dashed) and dashed.startswith("--") and dashed.strip("-"):
            option = options[spelling]
            meanings.setdefault((option.name, option.switches.get(spelling), negated), name)
    names = sorted(meanings.values())
    # If a prefix fits just one flag that has an effect, the ignored and refused ones do not count.
    if len(working := [name for name in names if options[known[name][0]].is_supported]) == 1:
        names = working
    if not names:
        advice = did_you_mean(dashed.lstrip("-"), (name[2:] for name in known), "--{}".format)
        raise ConfigError(f"Unknown flag {flag}.{advice}")
    if len(names) > 1:
        listed = ", ".join(names[:5]) + (" and more" if len(names) > 5 else "")
        raise ConfigError(f"{flag} is ambiguous: it could be {listed}.")
    return known[names[0]]


def _is_flag(argument: str) -> bool:
    return re.match(r"--|-[A-Za-z]", argument) is not None


def _is_switch(spelling: str, option: Option) -> bool:
    return option.kind is bool or spelling in option.switches


def _take_value(flag: str, spelling: str, option: Option, arguments: deque[str]) -> Any:
    if _is_switch(spelling, option):
        # In 2024 some of vLLM's switches took a value.
        return arguments.popleft() if arguments and arguments[0].lower() in TRUTH else True
    takes_many = option.kind is list and not option.repeats
    values: list[str] = []
    while arguments and not _is_flag(arguments[0]) and (takes_many or not values):
        values.append(arguments.popleft())
    if not values and bool in get_args(option.type):
        return True
    if not values:
        raise ConfigError(f"{flag} needs a value.")
    return values if takes_many else values[0]


def _nested(keys: list[str], text: Any) -> Any:
    """`--flag.a.b 1` means `--flag '{"a": {"b": 1}}'`."""
    value: Any = Unquoted(text)
    if value == "null" or value.startswith(("{", "[", '"')):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    for key in reversed(keys):
        value = {key.replace("-", "_"): value}
    return value


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new
