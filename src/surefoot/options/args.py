"""The engine's options in Python: as keywords, as `EngineArgs`, and in a script's own argparse."""

import argparse
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError
from surefoot.options.assemble import assemble
from surefoot.options.option import Option, as_flag, by_spelling, ungrouped
from surefoot.options.table import ENGINE, HTTP, REQUESTS
from surefoot.options.unsupported import MISSING, NO_EFFECT
from surefoot.options.values import check, did_you_mean, given_as, parse

_OPTIONS = [*ungrouped(ENGINE), *NO_EFFECT, *MISSING]
_KEYWORDS = by_spelling(_OPTIONS) | by_spelling(
    replace(option, no_effect="only the HTTP server uses it") for option in REQUESTS + HTTP
)
# The device decides these two. Until then they read as on a CPU, since scripts compute with them.
_CPU_DEFAULTS = {"max_num_seqs": 128, "max_num_batched_tokens": 512}


def engine_config(keywords: Mapping[str, Any]) -> EngineConfig:
    """Raises `ConfigError`. None leaves a keyword unset, and any value may be given as text."""
    given = [given_as(_option(name), name, name, value) for name, value in keywords.items()]
    return assemble(check(given, _KEYWORDS), spell=str)


def _option(keyword: str) -> Option:
    if keyword not in _KEYWORDS:
        raise ConfigError(f"Unknown option {keyword}.{did_you_mean(keyword, _KEYWORDS)}")
    return _KEYWORDS[keyword]


class AsyncEngineArgs:
    """Takes the same keywords as `LLM`. They can be read and assigned as attributes."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        for keyword in keywords:
            _option(keyword)
        vars(self).update(keywords, model=model)

    def __getattr__(self, name: str) -> Any:
        if name not in _KEYWORDS:
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        return _CPU_DEFAULTS.get(name, getattr(EngineConfig(model=""), name, None))

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if name in _KEYWORDS}
        shown |= {name: "..." for name in shown if _KEYWORDS[name].secret and shown[name]}
        keywords = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        return f"{type(self).__name__}({keywords})"

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds the engine's flags to a script's parser. The script's own flags keep their names."""
        # The script may add a flag of its own later, and argparse has no public way to allow that.
        parser.conflict_handler = parser._optionals.conflict_handler = "resolve"
        for option in _OPTIONS:
            _add_arguments(parser, option)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{each.name: getattr(args, each.name, None) for each in _OPTIONS})


EngineArgs = AsyncEngineArgs


def _add_arguments(parser: argparse.ArgumentParser, option: Option) -> None:
    """All of an option's spellings set the one attribute that has its name."""
    # A default would contradict the same setting in --speculative-config.
    default = None if option.name.startswith("speculative_") else option.default

    def add(*spellings: str, help: str = "", **how: Any) -> None:
        flags = [as_flag(spelling) for spelling in spellings]
        flags += [f"--{each}" for each in spellings if "_" in each]
        if free := [flag for flag in flags if flag not in parser._option_string_actions]:
            help = help or argparse.SUPPRESS
            parser.add_argument(*free, dest=option.name, default=default, help=help, **how)

    def add_switch(spellings: list[str], on: Any, off: Any, help: str = "") -> None:
        negated = [f"no_{each}" for each in spellings if not each.startswith("-")]
        add(*spellings, action="store_const", const=on, help="" if default else help)
        add(*negated, action="store_const", const=off, help=help if default else "")

    names = [option.name, *option.also.split()]
    if option.kind is bool:
        add_switch(names, True, False, option.help)
    else:
        add(
            *names,
            type=partial(_argument_value, option),
            nargs="+" if option.kind is list else None,
            metavar=option.metavar,
            help=option.help,
        )
    for spelling, (on, off) in option.switches.items():
        add_switch([spelling], on, off)


def _argument_value(option: Option, text: str) -> Any:
    if not option.is_supported or text in option.no_effect_values:
        return text
    try:
        return parse(option, "the value", text)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
