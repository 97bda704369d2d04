"""`surefoot train-draft`: trains an EAGLE-3 head on a model's own answers."""

import logging
import shlex
import sys
from pathlib import Path

from surefoot.cli.command import defaults, model_command, read_settings
from surefoot.core.errors import ConfigError
from surefoot.options.option import Option
from surefoot.system.prompt_files import read_prompts

# fmt: off
_OPTIONS = [
    Option("out", "DIR", "A new folder for the head", nonempty=True),
    Option("prompts", "FILE", "A prompt on each line, JSON Lines, or CSV", nonempty=True,
           unset="the model writes its own"),
    Option("minutes", "N", "Time for the run", type=float, default=60.0, low=1e-6, high=10**6),
    Option("max_disk_bytes", "N", "Most bytes of hidden states that are kept in DIR meanwhile",
           type=int, default=8 * 2**30, low=2**20, high=2**63 - 1),
]
# fmt: on
COMMAND = model_command(
    "train-draft MODEL --out DIR [--prompts FILE] [--minutes N] [options]",
    "Have MODEL answer prompts, and train an EAGLE-3 draft head on its hidden states. The same\n"
    "command resumes an interrupted run, with the time that it has left.",
    {"Training": _OPTIONS},
)


def main(arguments: list[str]) -> int:
    logging.getLogger("surefoot").setLevel(logging.WARNING)  # The bar shows the progress.
    settings = read_settings(COMMAND, arguments)
    given = defaults(_OPTIONS) | settings.own
    if not given["out"]:
        raise ConfigError("train-draft needs --out DIR, a new folder for the head.")
    if settings.engine.data_parallel_size > 1:
        raise ConfigError(
            "train-draft reads hidden states in its own process, so it has no use for replicas. "
            "Give their devices to --tensor-parallel-size or --pipeline-parallel-size."
        )
    out = Path(given["out"]).expanduser()
    prompts = read_prompts(Path(given["prompts"]).expanduser()) if given["prompts"] else []

    from surefoot.training.progress import describe
    from surefoot.training.train import train_draft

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
