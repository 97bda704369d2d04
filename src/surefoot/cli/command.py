"""A command's options: reading them, and its `--help`."""

import logging
import os
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError
from surefoot.options import table
from surefoot.options.assemble import assemble
from surefoot.options.flags import read_flags
from surefoot.options.option import Groups, Option, as_flag, by_spelling, ungrouped, with_fields
from surefoot.options.unsupported import MISSING, NO_EFFECT, NO_EFFECT_VARIABLES
from surefoot.options.values import TRUTH, check, parse
from surefoot.server.config import ServerConfig

logger = logging.getLogger(__name__)

_GENERAL = [
    Option("config", "FILE", "YAML with any of these options; flags override it"),
    Option(
        "log_level",
        "LEVEL",
        "debug, info, warning, error or critical",
        type=Literal["debug", "info", "warning", "error", "critical"],
        also="uvicorn_log_level",
        values={"trace": "debug"},
    ),
]
_HELP_COLUMN = 34
_FORMS = "Unique prefixes and underscores work too. In sizes, 32k is 32,000 and 32K is 32,768."


@dataclass(frozen=True)
class Command:
    usage: str
    description: str
    groups: Groups
    positional: Option
    unlisted: Iterable[Option] = ()  # Known, but of no use to this command.

    @property
    def options(self) -> dict[str, Option]:
        """By each of their spellings."""
        return by_spelling([*self.unlisted, *ungrouped(self.groups)])

    def read(self, arguments: list[str]) -> dict[str, Any]:
        """The checked values of the options that were given. Raises `ConfigError`."""
        given = read_flags(arguments, self.options, self.positional)
        for option, written, value in given:
            if option.name == "log_level":  # Now, because checking the rest logs lines.
                level = parse(option, written, str(value).lower())
                for name in ("surefoot", "uvicorn"):
                    logging.getLogger(name).setLevel(level.upper())
        return check((each for each in given if each.option.name != "log_level"), self.options)

    def help(self) -> str:
        lines = [f"usage: surefoot {self.usage}", "", self.description]
        for title, options in self.groups.items():
            lines += ["", f"{title}:"]
            for option in options:
                usage, default = f"  {flag_usage(option)}  ", default_text(option)
                text = f"{option.help} [{default}]" if default else option.help
                if len(usage) > _HELP_COLUMN:
                    lines.append(usage.rstrip())
                    usage = ""
                first, rest = usage.ljust(_HELP_COLUMN), " " * _HELP_COLUMN
                lines += textwrap.wrap(text, 100, initial_indent=first, subsequent_indent=rest)
        return "\n".join([*lines, "", _FORMS])


def flag_usage(option: Option) -> str:
    """A switch is shown in the form that changes its default, and its help describes that."""
    flag = as_flag(f"no_{option.name}" if option.default is True else option.name)
    return f"{flag} {option.metavar}".strip()


def default_text(option: Option) -> str:
    default = option.default
    if default is None or isinstance(default, bool | tuple):
        return option.unset
    if isinstance(default, str):
        return option.unset or default
    for unit, size in (("G", 2**30), ("M", 2**20)):
        if default and default % size == 0:
            return f"{default // size}{unit}"
    return f"{default:g}"


def defaults(options: list[Option]) -> dict[str, Any]:
    return {option.name: option.default for option in options}


def model_command(usage: str, description: str, groups: Groups) -> Command:
    """A command that runs a model, with its own `groups` of options beside the engine's.

    It lets through the server's options that it does not use, so one config file serves them all.
    """
    unused = [
        replace(option, no_effect="this command does not use it")
        for option in with_fields(ServerConfig, table.REQUESTS + table.HTTP)
    ]
    own = {title: with_fields(ServerConfig, options) for title, options in groups.items()}
    groups = {**own, **table.ENGINE, "General": _GENERAL}
    description += "\nThe flags of vLLM and SGLang are understood too."
    model = by_spelling(ungrouped(groups))["model"]
    return Command(usage, description, groups, model, [*unused, *NO_EFFECT, *MISSING])


class Settings(NamedTuple):
    engine: EngineConfig
    server: ServerConfig
    own: dict[str, Any]  # The rest of what was given.


def read_settings(command: Command, arguments: list[str]) -> Settings:
    """Reads the options of a `model_command`."""
    values = command.read(arguments)

    def take(names: Iterable[str]) -> dict[str, Any]:
        return {name: values.pop(name) for name in names if name in values}

    engine = assemble(take(option.name for option in ungrouped(table.ENGINE)), as_flag)
    server = take(ServerConfig.__struct_fields__)
    if key := os.environ.get("SUREFOOT_API_KEY") or os.environ.get("VLLM_API_KEY"):
        server.setdefault("api_keys", (key,))
    if TRUTH.get(os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower()):
        server.setdefault("allow_runtime_lora_updating", True)
    for name in engine.lora_modules.keys() & (server.get("served_model_names") or [engine.model]):
        raise ConfigError(f"--lora-modules gives an adapter the model's own name, {name}.")
    for variable, reason in NO_EFFECT_VARIABLES.items():
        if os.environ.get(variable):
            logger.warning("%s has no effect: %s.", variable, reason)
    return Settings(engine, ServerConfig(**server), values)
