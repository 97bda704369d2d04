"""From a command line and its `--config` file to keywords, in the spellings of vLLM and SGLang.

argparse cannot do this: it has no dotted keys, and it calls a prefix ambiguous even when all
the flags that it could mean are spellings of one option.
"""

import json
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.core.errors import ConfigError
from surefoot.options.config_file import read_config
from surefoot.options.parser import did_you_mean

SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-sc": "--speculative-config",
    "-q": "--quantization",
    "-i": "--input-file",
    "-o": "--output-file",
}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


def as_flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


@dataclass(frozen=True)
class Flags:
    """The flags of one command."""

    types: Mapping[str, type]  # By keyword. A bool is a switch, and a list takes several values.
    aliases: Mapping[str, str]

    def read(self, arguments: list[str]) -> dict[str, Any]:
        """Each keyword's last value, as text if it was given as text. Flags beat the file."""
        given = self._from_arguments(deque(arguments))
        if "config" in given:
            stored = self._from_file(Path(given.pop("config")))
            for keyword in stored.keys() & given.keys():
                if self.types[keyword] is dict:  # A dotted key changes that key alone.
                    earlier = _as_object(as_flag(keyword), stored[keyword])
                    given[keyword] = _merged(earlier, given[keyword])
            given = stored | given
        # One option may have come under several names; the last of them counts.
        last = {self._option(keyword): keyword for keyword in given}
        return {keyword: given[keyword] for keyword in last.values()}

    def _option(self, keyword: str) -> str:
        return self.aliases.get(keyword, keyword)

    def _from_arguments(self, arguments: deque[str]) -> dict[str, Any]:
        given: dict[str, Any] = {}
        positional = []
        while arguments:
            argument = arguments.popleft()
            if not _is_flag(argument):
                positional.append(argument)
                continue
            written, has_value, attached = argument.partition("=")
            flag, *keys = written.split(".")
            keyword, negated = self._resolve(SHORT_FLAGS.get(flag, flag))
            kind = self.types.get(keyword, str)
            value = attached if has_value else _take_value(written, kind, arguments)
            earlier = given.pop(keyword, {})
            if kind is dict:
                value = _merged(_as_object(flag, earlier), _as_object(flag, _nested(keys, value)))
            elif keys:
                raise ConfigError(f"{flag} takes no dotted keys, as in {written}.")
            given[keyword] = _truth(written, value) != negated if kind is bool else value
        if len(positional) > 1:
            raise ConfigError(f"Unexpected argument {positional[1]!r}: name only one model.")
        if positional:
            for keyword in ("model", "model_path"):
                if given.pop(keyword, positional[0]) != positional[0]:
                    raise ConfigError(
                        f"Unexpected argument {positional[0]!r}: {as_flag(keyword)} is given too."
                    )
            given["model"] = positional[0]
        return given

    def _from_file(self, path: Path) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for line, key, value in read_config(path):
            try:
                keyword, negated = self._resolve("--" + key.removeprefix("--"))
                if self._option(keyword) in map(self._option, given):
                    raise ConfigError(f"{key} is set twice.")
                if keyword == "config":
                    raise ConfigError("A config file cannot name another.")
                if value == "":  # As a template leaves it; an empty key must not open the server.
                    raise ConfigError(f"{key} has no value. Give one, or write null.")
                if value is not None:
                    is_switch = self.types[keyword] is bool
                    given[keyword] = _truth(key, value) != negated if is_switch else value
            except ConfigError as error:
                raise ConfigError(f"{path}, line {line}: {error}") from None
        return given

    def _resolve(self, flag: str) -> tuple[str, bool]:
        """The keyword that a flag or its prefix stands for, and whether `--no-` negates it."""
        known = {as_flag(keyword): (keyword, False) for keyword in (*self.types, "config")}
        known |= {as_flag(f"no_{k}"): (k, True) for k, kind in self.types.items() if kind is bool}
        dashed = flag.replace("_", "-")
        if dashed in known:
            return known[dashed]
        options: dict[tuple[str, bool], str] = {}
        for name, (keyword, negated) in known.items():
            if name.startswith(dashed) and dashed.strip("-"):
                options.setdefault((self._option(keyword), negated), name)
        if not options:
            raise ConfigError(f"Unknown flag {flag}.{did_you_mean(dashed, known)}")
        names = sorted(options.values())
        if len(names) > 1:
            listed = ", ".join(names[:5]) + (" and more" if len(names) > 5 else "")
            raise ConfigError(f"{flag} is ambiguous: it could be {listed}.")
        return known[names[0]]


def _is_flag(argument: str) -> bool:
    return re.match(r"--|-[A-Za-z]", argument) is not None


def _take_value(flag: str, kind: type, arguments: deque[str]) -> Any:
    if kind is bool:
        # In 2024 some of vLLM's switches took a value.
        return arguments.popleft() if arguments and arguments[0].lower() in _TRUTH else "true"
    values: list[str] = []
    while arguments and not _is_flag(arguments[0]) and (kind is list or not values):
        values.append(arguments.popleft())
    if not values:
        raise ConfigError(f"{flag} needs a value.")
    return values if kind is list else values[0]


def _truth(flag: str, value: object) -> bool:
    if str(value).lower() not in _TRUTH:
        raise ConfigError(f"{flag} must be true or false, not {value!r}.")
    return _TRUTH[str(value).lower()]


def _nested(keys: list[str], text: str) -> Any:
    """`--flag.a.b 1` means `--flag '{"a": {"b": 1}}'`."""
    if not keys:
        return text
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    for key in reversed(keys):
        value = {key.replace("-", "_"): value}
    return value


def _as_object(flag: str, value: Any) -> dict[str, Any]:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{flag} must be a JSON object, but got {value!r}: {error}.") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{flag} must be a JSON object, not {value!r}.")
    return value


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new
