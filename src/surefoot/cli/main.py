"""Picks the command, and turns whatever ends it into one line and an exit status."""

import importlib
import io
import logging
import os
import signal
import sys
from importlib.metadata import version
from types import ModuleType

from surefoot.core.errors import ConfigError, SurefootError
from surefoot.options.values import did_you_mean

# Each is a module here, with a `COMMAND` that holds its options and a `main(arguments) -> int`.
COMMANDS = {
    "serve": "serve a model over HTTP",
    "chat": "chat with a model in the terminal",
    "run-batch": "answer an OpenAI batch file",
    "bench": "measure OpenAI-compatible servers, side by side",
    "train-draft": "train a draft head for a model",
}
HELP_FLAGS = ("-h", "--help")


def main(arguments: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The terminal may lack a model's characters.
    try:
        return _dispatch(sys.argv[1:] if arguments is None else arguments)
    except SurefootError as error:
        print("surefoot: error:", _one_line(str(error)), file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _dispatch(arguments: list[str]) -> int:
    command = arguments[0].replace("_", "-") if arguments else "--help"
    if command in HELP_FLAGS:
        lines = (f"  {name:12} {summary}" for name, summary in COMMANDS.items())
        print("usage: surefoot [--version] COMMAND [--help] ...\n", *lines, sep="\n")
        return 0
    if command in ("-v", "--version"):
        print(version("surefoot"))
        return 0
    if command not in COMMANDS:
        advice = did_you_mean(command, COMMANDS) or f" Choose from {', '.join(COMMANDS)}."
        raise ConfigError(f"There is no command {command!r}.{advice}")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%m-%d %H:%M:%S")
    for name in ("surefoot", "uvicorn"):
        logging.getLogger(name).setLevel(logging.INFO)
    module = command_module(command)
    # vLLM also has --help=TOPIC.
    if any(argument.partition("=")[0] in HELP_FLAGS for argument in arguments):
        print(module.COMMAND.help())
        return 0
    return int(module.main(arguments[1:]))


def command_module(command: str) -> ModuleType:
    """Imported only when it is asked for, since each has heavy imports of its own."""
    return importlib.import_module(f"surefoot.cli.{command.replace('-', '_')}")


def _one_line(message: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(message.split()))
