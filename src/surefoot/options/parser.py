"""argparse with the spellings that every command takes, and with errors of one line."""

import argparse
import difflib
import re
from collections.abc import Iterable
from typing import NoReturn

from surefoot.core.errors import ConfigError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, usage: str, description: str) -> None:
        super().__init__(
            prog=f"surefoot {command}",
            usage=f"%(prog)s {usage}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")

    def read(self, arguments: list[str]) -> argparse.Namespace:
        options, unknown = self.parse_known_intermixed_args(list(map(dashed, arguments)))
        for argument in unknown:
            if argument.startswith("-"):
                flag = argument.partition("=")[0]
                advice = did_you_mean(flag, self._option_string_actions)
                raise ConfigError(f"Unknown flag {flag}.{advice}")
        if unknown:
            self.error(f"Unexpected argument {unknown[0]!r}")
        return options


def dashed(argument: str) -> str:
    """A flag's name with dashes for underscores. Its dotted keys and its value stay."""
    return re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), argument)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
