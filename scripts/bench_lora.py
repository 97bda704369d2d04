"""Measures what LoRA costs: streams on several adapters, against the same on the base model.

    python scripts/bench_lora.py MODEL [--quantization int8]

The adapters are random, and cover every linear layer but the output layer. The runs take turns.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from statistics import median

from surefoot import LLM, LoRARequest, SamplingParams
from surefoot.checkpoints import open_checkpoint

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import tiny_adapters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    sizes = {"streams": 16, "adapters": 8, "rank": 16, "prompt": 32, "answer": 64, "rounds": 5}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    source = open_checkpoint(args.model).weight_files()[0].parent
    settings = {"quantization": args.quantization, "speculation": False, "enable_lora": True}
    with tempfile.TemporaryDirectory() as scratch, LLM(args.model, **settings) as llm:
        adapters = []
        for i in range(args.adapters):
            folder = tiny_adapters.build(
                f"{scratch}/{i}", source, rank=args.rank, seed=i, size=0.01
            )
            adapters.append(LoRARequest(str(i), i + 1, str(folder)))
        mixed = [adapters[i % len(adapters)] for i in range(args.streams)]
        random = Random(0)

        def rate(requests: list[LoRARequest] | None, tokens: int = args.answer) -> float:
            prompts = [random.choices(range(100, 1000), k=args.prompt) for _ in mixed]
            params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            started = time.perf_counter()
            llm.generate(prompts, params, use_tqdm=False, lora_request=requests)
            return len(prompts) * tokens / (time.perf_counter() - started)

        rate(mixed, tokens=2)  # Loads them.
        rounds = [(rate(None), rate(mixed)) for _ in range(args.rounds)]
    base, adapted = map(median, zip(*rounds, strict=True))
    ratios = sorted(second / first for first, second in rounds)
    print(f"Tokens per second: {base:.0f} on the base model, {adapted:.0f} on the adapters")
    print(f"Ratio: {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
