"""Measures the share of a speculating step that is spent outside the CPU's native kernels.

    python scripts/bench_step.py MODEL PROMPTS.jsonl [--quantization int8]

One greedy stream runs through the engine, in this process. The prompts are in Spec-Bench's format.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

from transformers import AutoTokenizer

from surefoot.backends.cpu import isa
from surefoot.core.config import EngineConfig
from surefoot.core.messages import Vocabulary
from surefoot.engine.engine import Engine

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.engine import fake


class KernelTimer:
    """Adds up the time in the native calls that compute. Its own cost counts as Python's."""

    def __init__(self) -> None:
        self.seconds = 0.0
        for native in map(isa.kernels, isa.supported()):
            native.Program.run = self._timed(native.Program.run)
            for name in ("draw", "rank", "copy_slots"):
                setattr(native, name, self._timed(getattr(native, name)))

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            self.seconds += time.perf_counter() - started
            return result

        return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--answers", type=int, default=8)
    args = parser.parse_args()

    kernels, tokenizer = KernelTimer(), AutoTokenizer.from_pretrained(args.model)
    engine = Engine(
        EngineConfig(model=args.model, quantization=args.quantization, max_total_tokens=1024)
    )
    engine.handle(Vocabulary(len(tokenizer), [tokenizer.eos_token_id]))
    steps = []
    for i, line in enumerate(
        Random(0).sample(args.prompts.read_bytes().splitlines(), args.answers)
    ):
        chat = [{"role": "user", "content": " ".join(json.loads(line)["turns"][0].split()[:24])}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        stops = [tokenizer.eos_token_id]
        engine.handle(fake.submit(i, tokenizer.encode(text), 96, stop_token_ids=stops))
        while engine.busy:
            kernels.seconds, started = 0.0, time.perf_counter()
            updates = engine.step().updates
            seconds = time.perf_counter() - started
            if drafted := sum(update.drafted for update in updates):
                steps.append((drafted, seconds, seconds - kernels.seconds))
    drafted, seconds, python = (sum(column) / len(steps) for column in zip(*steps, strict=True))
    print(f"{len(steps)} speculating steps, with {drafted:.1f} draft tokens on average")
    print(f"Python: {python * 1e3:.2f} of {seconds * 1e3:.2f} ms, or {python / seconds:.1%}")


if __name__ == "__main__":
    main()
