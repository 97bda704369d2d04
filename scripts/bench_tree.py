"""Times what a tree of drafts costs, relative to one row. Two models are also compared.

    python scripts/bench_tree.py MODEL --rows 2 4 8 [--quantization int4]
    python scripts/bench_tree.py HYBRID DENSE

A step is the pass, the logits of all its rows, and keeping the accepted drafts: copying their KV
and replaying them on the recurrent states. The sizes and the models take turns. The weights may be
random.
"""

import argparse
import time
from collections.abc import Callable, Sequence

import numpy as np

from surefoot.backends import open_backend
from surefoot.backends.ops import Backend
from surefoot.bench.figures import estimate
from surefoot.checkpoints import open_checkpoint
from surefoot.core.batch import PAGE_SIZE, Branch, Replay, Span, pages_for
from surefoot.core.config import EngineConfig, Quantization
from surefoot.models import load_model
from surefoot.models.caches import Caches

CONTEXT = 256
# The parent of each of 15 drafts. With the last token, which is -1, the tree has 16 rows.
PARENTS = (-1, 0, -1, 1, 0, 2, 3, -1, 1, 4, 6, 0, 5, 3, 7)
ACCEPTED = (0, 1, 3)


def tree(rows: int) -> list[Branch]:
    branches: list[Branch] = []
    for slot, parent in enumerate(PARENTS[: rows - 1]):
        branches.append(Branch(slot, [*(branches[parent].slots if parent >= 0 else ()), slot]))
    return branches


def load_step(
    name: str, ops: Backend, quantization: Quantization | None
) -> Callable[[Sequence[Branch]], float]:
    """A function that runs one step after the prompt, and gives its time in seconds."""
    model = load_model(
        open_checkpoint(name), ops, max_model_len=2 * CONTEXT, quantization=quantization
    )
    pages = range(1, 1 + pages_for(2 * CONTEXT))  # Page 0 holds the scratch slots.
    caches = Caches(ops, model.keeps, len(pages), scratch=PAGE_SIZE)
    run = model.compile(caches.layers, CONTEXT, eager=False)
    run([Span(pages, 0, range(CONTEXT), saves=[(CONTEXT, 0)])])
    targets = [PAGE_SIZE + CONTEXT + 1 + depth for depth in range(len(ACCEPTED))]

    def step(branches: Sequence[Branch]) -> float:
        start = time.perf_counter()
        span = Span(pages, CONTEXT, [1], branches, state=0, saves=[(1, 0)])
        model.logits(run([span]), range(span.rows))
        if branches:
            accepted = [slot for slot in ACCEPTED if slot < len(branches)]
            ops.copy_slots(caches.paged, accepted, targets[: len(accepted)])
            ops.replay(caches.recurrent, [Replay(0, accepted)])
        return time.perf_counter() - start

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--rows", type=int, nargs="+", choices=range(2, 17), default=[16])
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    ops = open_backend(EngineConfig(model="", device="cpu"), "bfloat16")
    steps = [load_step(name, ops, args.quantization) for name in args.models]

    trees = [tree(rows) for rows in (1, *args.rows)]
    # Seconds, by round, model and size. The first round only warms up.
    seconds = np.array(
        [[[step(each) for each in trees] for step in steps] for _ in range(1 + args.rounds)]
    )[1:]
    ratios = seconds[..., 1:] / seconds[..., :1]

    def report(label: str, values: np.ndarray) -> None:
        figure = estimate(values.tolist())
        print(f"{label}: {figure.median:.2f} ({figure.low:.2f} to {figure.high:.2f})")

    for model, name in enumerate(args.models):
        report(f"{name}, ms for one row", 1000 * seconds[:, model, 0])
        for size, rows in enumerate(args.rows):
            report(f"  {rows} rows over one", ratios[:, model, size])
            if model:
                report("  the first model's over that", ratios[:, 0, size] / ratios[:, model, size])


if __name__ == "__main__":
    main()
