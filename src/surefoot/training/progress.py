"""Shows how a run is going: a bar in a terminal, and a line a minute in a log."""

import sys

from tqdm import tqdm

from surefoot.training.eagle3.acceptance import NODES
from surefoot.training.run_folder import Evaluation

_SECONDS_PER_LINE = 60.0


class Progress:
    def __init__(self, seconds: float) -> None:
        self._total = seconds
        self._bar = tqdm(
            total=seconds, bar_format="{percentage:3.0f}%|{bar:20}| {desc}", disable=None
        )
        self._phase, self._written_at = "", 0.0

    def show(self, seconds: float, phase: str, status: str) -> None:
        line = f"{self._time(seconds)} {phase}: {status}"
        if not self._bar.disable:
            self._bar.set_description_str(line, refresh=False)
            self._bar.update(min(seconds, self._total) - self._bar.n)
        elif phase != self._phase or seconds >= self._written_at + _SECONDS_PER_LINE:
            self._phase, self._written_at = phase, seconds
            print(line, file=sys.stderr)

    def report(self, evaluation: Evaluation) -> None:
        tqdm.write(
            f"{self._time(evaluation.seconds)} Held out: {describe(evaluation)}", file=sys.stderr
        )

    def close(self) -> None:
        self._bar.close()

    def _time(self, seconds: float) -> str:
        return f"{tqdm.format_interval(seconds)} of {tqdm.format_interval(self._total)}"


def describe(evaluation: Evaluation) -> str:
    return (
        f"{evaluation.first_token:.1%} of first guesses are right, "
        f"{evaluation.tokens_per_step:.2f} tokens per step with {NODES} nodes"
    )
