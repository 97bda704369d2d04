"""Compares an 8-bit KV with one of floats, on a CPU: `bench_kv.py MODEL speed|divergence`.

`speed` times a decode's pass and logits, with the formats in turns. The KV is filled with copies of
one page, since a long prompt takes minutes. `divergence` scores a text from standard input.
"""

import argparse
import statistics
import sys
import time

from transformers import AutoTokenizer

from surefoot.backends import open_backend
from surefoot.checkpoints import open_checkpoint
from surefoot.core.batch import PAGE_SIZE, Span, pages_for
from surefoot.core.config import EngineConfig
from surefoot.models import load_model
from surefoot.models.caches import Caches

FORMATS = (None, "fp8", "int8")


def speed(model, caches, length, rounds):
    pages, slots = range(pages_for(length + 1)), range(PAGE_SIZE, length)
    passes = {name: model.compile(kv.layers, PAGE_SIZE, False) for name, kv in caches.items()}
    for name, run in passes.items():
        run([Span(pages, 0, range(100, 100 + PAGE_SIZE))])
        model.ops.copy_slots(caches[name].paged, [slot % PAGE_SIZE for slot in slots], slots)
    seconds = {name: [] for name in passes}
    for _ in range(rounds):
        for name, run in passes.items():
            start = time.perf_counter()
            model.logits(run([Span(pages, length, [100])]), [0])
            seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        gains = [floats / own for floats, own in zip(seconds[None], times, strict=True)]
        low, gain, high = statistics.quantiles(gains)
        print(f"{name}: {1e3 * statistics.median(times):.1f} ms,", end=" ")
        print(f"{gain:.3f} times as fast (quartiles {low:.3f} and {high:.3f})")


def divergence(model, caches, tokens):
    exact = None
    for name, kv in caches.items():
        run = model.compile(kv.layers, len(tokens), False)
        states = run([Span(range(pages_for(len(tokens))), 0, tokens)])
        ours = model.logits(states, range(len(tokens))).log_softmax(-1)
        exact = ours if exact is None else exact
        mean = (exact.exp() * (exact - ours)).sum(-1).mean()
        same = (exact.argmax(-1) == ours.argmax(-1)).float().mean()
        print(f"{name}: mean KL {mean:.5f}, the same best token at {same:.1%} of {len(tokens)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("measure", choices=["speed", "divergence"])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    args = parser.parse_args()

    checkpoint = open_checkpoint(args.model)
    configs = [EngineConfig(model=args.model, device="cpu", kv_cache_dtype=f) for f in FORMATS]
    backends = [open_backend(config, checkpoint.precision) for config in configs]
    length = args.tokens + 1
    model = load_model(
        checkpoint, backends[0], max_model_len=length, quantization=args.quantization
    )
    # A CPU's cache knows its own format, so one copy of the weights serves all three.
    caches = {ops.kv_format: Caches(ops, model.keeps, pages_for(length)) for ops in backends}
    if args.measure == "speed":
        speed(model, caches, args.tokens, args.rounds)
    else:
        tokens = AutoTokenizer.from_pretrained(args.model).encode(sys.stdin.read())
        divergence(model, caches, tokens[: args.tokens])


if __name__ == "__main__":
    main()
