"""Times the CUDA backend on random weights of Llama-2-7B's shape. `make bench-gpu` runs it.

Each figure is a ratio to something measured on the same GPU in the same run.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
sys.path[:] = [str(ROOT / "src"), *sys.path, str(ROOT / "scripts/standins")]

import torch  # noqa: E402
from torch.nn import functional  # noqa: E402

from surefoot.checkpoints.weights import RandomWeights  # noqa: E402
from surefoot.core.batch import PAGE_SIZE, Branch, Span, pages_for  # noqa: E402
from surefoot.core.config import EngineConfig  # noqa: E402
from surefoot.core.draws import Draw, Sampling  # noqa: E402
from surefoot.core.errors import SurefootError  # noqa: E402
from surefoot.core.messages import Submit, Vocabulary  # noqa: E402
from surefoot.engine.engine import Engine  # noqa: E402
from surefoot.workers.local import LocalWorker  # noqa: E402
from surefoot.workers.worker import scratch_slots  # noqa: E402

TREE_NODES = 32
WEIGHT_BYTES = {None: 2, "int8": 1 + 4 / 32, "int4": 0.5 + 4 / 32}  # With a word for each group.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # The second is for the interpreter.


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"layers": 32, "hidden": 4096, "inner": 11008, "heads": 32, "vocabulary": 32000}
    sizes |= {"prompt": 2048, "context": 512, "repeats": 20}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"[{default}]")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    return parser.parse_args()


def random(*shape):
    """Vectors are the weights of norms."""
    return torch.randn(shape, device=DEVICE) * shape[-1] ** -0.5 + (len(shape) == 1)


def open_worker(args, folder):
    length = max(args.prompt, args.context + TREE_NODES + args.repeats)
    model = {
        "model_type": "llama",
        "num_hidden_layers": args.layers,
        "hidden_size": args.hidden,
        "intermediate_size": args.inner,
        "num_attention_heads": args.heads,
        "vocab_size": args.vocabulary,
    }
    (Path(folder) / "config.json").write_text(json.dumps(model))
    config = EngineConfig(
        model=folder,
        device="cuda",
        load_format="dummy",
        dtype=args.dtype,
        quantization=args.quantization,
        max_model_len=length,
        max_total_tokens=length,
        max_num_batched_tokens=args.prompt,
        # Scratch slots for the tree, but nothing that would draft for the one stream.
        speculative_policy="fixed",
        lookup=False,
    )
    # The host would take a minute to draw the weights.
    with patch.object(RandomWeights, "tensor", lambda self, name, *shape: random(*shape)):
        return LocalWorker(config)


def seconds(work, repeats):
    """The median. `work` ends by reading a result, and so waits for the GPU."""
    times = []
    for _ in range(repeats + 1):  # The first is a warm-up.
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def bandwidth(repeats):
    """Bytes read and written per second, in a copy that is far larger than any cache."""
    source = torch.ones(2**30 if DEVICE == "cuda" else 2**20, dtype=torch.uint8, device=DEVICE)
    target = torch.empty_like(source)

    def copy():
        for _ in range(8):
            target.copy_(source)
        target[0].item()

    return 16 * source.nbytes / seconds(copy, repeats)


def bytes_per_token(args):
    """The weights and the KV. The output layer is never rounded to less than int8."""
    layer = (4 * args.hidden + 3 * args.inner) * WEIGHT_BYTES[args.quantization] + 4 * args.context
    output = args.vocabulary * WEIGHT_BYTES[args.quantization and "int8"]
    return args.hidden * (args.layers * layer + output)


def stream_seconds(worker, args):
    """Per token, through the whole engine."""
    engine = Engine(worker.info.config, worker)
    engine.handle(Vocabulary(args.vocabulary, []))
    prompt = [token % args.vocabulary for token in range(args.context)]
    fields = {"prompt_length": len(prompt), "max_tokens": args.repeats + 2}
    engine.handle(Submit(id=0, request=0, tokens=prompt, sampling=Sampling(), **fields))
    while not engine.step().updates:
        pass
    return seconds(engine.step, args.repeats)


def pass_seconds(worker, args, span, outputs):
    def work():
        worker.target.forward([span])
        worker.target.project(range(span.rows - outputs, span.rows))
        worker.target.draw([Draw(row, 0, Sampling(), args.vocabulary) for row in range(outputs)])

    return seconds(work, args.repeats)


def binary_tree(slots):
    branches = []
    for node, slot in enumerate(slots[: TREE_NODES - 1]):
        ancestors = branches[node // 2 - 1].slots if node > 1 else []
        branches.append(Branch(node, [*ancestors, slot]))
    return branches


@torch.inference_mode()
def torch_prefill_seconds(args):
    """The same model on cuBLAS and torch's fused attention. Its layers share their weights, which
    are larger than the cache, so that both models fit a small GPU."""

    def drawn(*shape):
        return random(*shape).to(getattr(torch, args.dtype))

    hidden, head_dim = args.hidden, args.hidden // args.heads
    qkv, out, norm = drawn(3 * hidden, hidden), drawn(hidden, hidden), drawn(hidden)
    up, down = drawn(2 * args.inner, hidden), drawn(hidden, args.inner)
    table, (cos, sin) = drawn(args.vocabulary, hidden), drawn(2, args.prompt, head_dim)
    tokens = torch.arange(args.prompt, device=DEVICE) % args.vocabulary

    def work():
        x = table[tokens]
        for _ in range(args.layers):
            heads = functional.rms_norm(x, [hidden], norm) @ qkv.T
            q, k, v = heads.view(args.prompt, 3, 1, -1, head_dim).permute(1, 2, 3, 0, 4)
            q, k = (torch.addcmul(t * cos, t.roll(head_dim // 2, -1), sin) for t in (q, k))
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = torch.addmm(x, attended[0].transpose(0, 1).flatten(1), out.T)
            gate, rest = (functional.rms_norm(x, [hidden], norm) @ up.T).chunk(2, dim=1)
            x = torch.addmm(x, functional.silu(gate) * rest, down.T)
        (functional.rms_norm(x[-1], [hidden], norm) @ table.T).argmax().item()

    return seconds(work, args.repeats)


def main(args):
    print("Drawing the weights and compiling the kernels. This takes a minute.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        worker = open_worker(args, folder)
    config = worker.info.config
    print(f"{config.isa}, torch {torch.__version__}, {args.quantization or args.dtype}", flush=True)

    peak, token = bandwidth(args.repeats), stream_seconds(worker, args)
    read = bytes_per_token(args)
    print(
        f"one stream: {1 / token:.1f} tokens/s, {read / token / peak:.0%} of the measured "
        f"{peak / 1e9:.0f} GB/s (goal: 75% or more)"
    )

    pages = list(range(pages_for(config.max_total_tokens)))
    tree = binary_tree(scratch_slots(config, len(pages)))
    start = args.context - min(PAGE_SIZE // 2, args.context)  # In the middle of a page.
    one = pass_seconds(worker, args, Span(pages, start, [0]), outputs=1)
    many = pass_seconds(worker, args, Span(pages, start, [0], tree), outputs=TREE_NODES)
    print(
        f"a tree of {TREE_NODES}: {1e3 * many:.2f} ms, {many / one:.2f} times one row's "
        f"{1e3 * one:.2f} ms (goal: 1.15 or less)"
    )

    prompt = [token % args.vocabulary for token in range(args.prompt)]
    ours = pass_seconds(worker, args, Span(pages, 0, prompt), outputs=1)
    theirs = torch_prefill_seconds(args)
    print(
        f"prefill: {args.prompt / ours:.0f} tokens/s, {theirs / ours:.0%} of torch's "
        f"{args.prompt / theirs:.0f} (goal: 80% or more)"
    )


if __name__ == "__main__":
    try:
        main(options())
    except (SurefootError, MemoryError) as error:
        sys.exit(str(error))
