"""`surefoot train-draft`: trains an EAGLE-3 head on a model's own answers."""

import logging
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from surefoot.cli.settings import Field, parse, read_settings
from surefoot.core.errors import ConfigError
from surefoot.options import help
from surefoot.training.prompts import read_prompts

HELP = f"""\
usage: surefoot train-draft MODEL --out DIR [--prompts FILE] [--minutes N] [options]

Have MODEL answer prompts, and train an EAGLE-3 draft head on its states. The same command resumes
an interrupted run, with the time that it has left.

training:
  --out DIR                       a new folder for the head
  --prompts FILE                  a prompt on each line, or JSON Lines of prompts or chat messages
                                  [the model writes its own]
  --minutes N                     time for the whole run [60]
  --max-disk-bytes N              most bytes of states that are kept in DIR meanwhile [8G]
{help.ENGINE}{help.GENERAL}"""

_PATH = Field(str, Annotated[str, Meta(min_length=1)], "a path")
_OPTIONS = {
    "out": _PATH,
    "prompts": _PATH,
    "minutes": Field(float, Annotated[float, Meta(gt=0, le=1e6)], "a number above 0"),
    "max_disk_bytes": Field(int, Annotated[int, Meta(ge=2**20)], "at least 1M"),
}
_DEFAULTS: dict[str, Any] = {"minutes": 60.0, "max_disk_bytes": 8 * 2**30}


def main(arguments: list[str]) -> int:
    if help.is_asked_for(arguments):
        print(HELP)
        return 0
    logging.getLogger("surefoot").setLevel(logging.WARNING)  # The bar shows the progress.
    settings = read_settings(arguments, {k: field.type for k, field in _OPTIONS.items()}, used=())
    given = _DEFAULTS | {k: parse(k, _OPTIONS[k], value) for k, value in settings.own.items()}
    if "out" not in given:
        raise ConfigError("train-draft needs --out DIR, a new folder for the head.")
    out = Path(given["out"]).expanduser()
    prompts = read_prompts(Path(given["prompts"]).expanduser()) if "prompts" in given else []

    from surefoot.training.progress import describe
    from surefoot.training.run import train_draft

    try:
        record = train_draft(
            settings.engine, prompts, out, 60 * given["minutes"], given["max_disk_bytes"]
        )
    except KeyboardInterrupt:
        print("Stopped. The same command resumes.", file=sys.stderr)
        raise
    command = ["surefoot", "serve", settings.engine.model, "--speculative-model", str(out)]
    print(f"The head in {out} is finished, after {record.seconds / 60:.1f} minutes.")
    print(f"On held-out prompts, {describe(record.curve[-1])}.")
    print(f"Use it with: {shlex.join(command)}")
    return 0
