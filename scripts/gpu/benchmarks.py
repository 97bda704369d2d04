"""The parts of the benchmark. `run.py` gives each a process: `benchmarks.py NAME OPTIONS_AS_JSON`.

Each figure is a ratio to something measured on the same GPU in the same run.
"""

import json
import shlex
import sys
import tempfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random
from urllib.request import ProxyHandler, Request, build_opener

import baseline
import shapes
import torch
from safetensors.torch import load_file
from timing import bandwidth, once, print_profile, seconds

from surefoot import LLM, SamplingParams
from surefoot.bench.servers import Target, open_server
from surefoot.core.batch import PAGE_SIZE, Branch, Span, Step, pages_for
from surefoot.core.config import EngineConfig, scratch_slots
from surefoot.core.draws import Draw, Sampling
from surefoot.workers.local import LocalWorker

TREE_NODES = 32
SPEEDUP_GOALS = {"fp8": 1.6, "int4": 2.5}


def report(args, line):
    print(f"== {line}")
    with Path(args.folder, "results").open("a") as file:
        print(line, file=file)


def remember(args, name, value):
    """For a later part, in another process."""
    Path(args.folder, name).write_text(repr(value))


def recall(args, name):
    """NaN if the part that measures it has failed."""
    path = Path(args.folder, name)
    return float(path.read_text()) if path.exists() else float("nan")


def dummy_model(args, shape, kind):
    folder = Path(tempfile.mkdtemp(dir=args.folder))
    shapes.write_config(folder, shape)
    shapes.draw_dummy_weights_on_the_gpu(kind)
    return {"model": str(folder), "load_format": "dummy", "device": "cuda", "dtype": args.dtype}


def random_tokens(shape, count, seed=0):
    return Random(seed).choices(range(shape["vocab_size"]), k=count)


def one_stream(args, kind=None, experts=False):
    """Through the whole engine, without speculation."""
    shape = shapes.shape_of(args, experts)
    settings = {"speculation": False, "max_total_tokens": 2 * (args.context + args.tokens)}
    prompt = {"prompt_token_ids": random_tokens(shape, args.context - args.tokens // 2)}
    name = "Qwen3-30B-A3B's shape" if experts else kind or args.dtype
    with LLM(**dummy_model(args, shape, kind), **settings) as llm:

        def generate(count):
            params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
            (output,) = llm.generate(prompt, params, use_tqdm=False)[0].outputs
            assert len(output.token_ids) == count, output

        short, long = (seconds(partial(generate, n), args.repeats) for n in (1, 1 + args.tokens))
        token = (long - short) / args.tokens
        if kind:
            ratio = f"{recall(args, 'token') / token:.2f} times {args.dtype}"
            goal = SPEEDUP_GOALS.get(kind, "none")
        else:
            peak = bandwidth(args.repeats)
            share = shapes.bytes_per_token(shape, args.context) / token / peak
            ratio = f"{share:.0%} of the measured {peak / 1e9:.0f} GB/s"
            goal = "60%" if experts else "85%"
        report(args, f"One stream, {name}: {1 / token:.1f} tokens/s, {ratio} (goal: {goal})")
        if not (kind or experts):
            remember(args, "token", token)
        print_profile(f"One stream, {name}", partial(generate, args.steps), args.steps)


def passes(args):
    """The worker alone, with two steps in flight."""
    shape, own_pages = shapes.shape_of(args), pages_for(args.context + 1)
    pool = max(args.streams * own_pages, pages_for(max(args.prompts)))
    config = EngineConfig(
        **dummy_model(args, shape, args.quantization),
        max_total_tokens=pool * PAGE_SIZE,
        max_num_seqs=args.streams,
    )
    worker = LocalWorker(config)
    config, runner, size = worker.info.config, worker.target, shape["vocab_size"]
    report(args, f"{config.isa}, torch {torch.__version__}, {args.quantization or args.dtype}")
    torch_seconds = partial(baseline.step_seconds, shape, args.dtype, repeats=args.repeats)

    def run(steps, **settings):
        sampling, last = Sampling(**settings), runner.draw([])
        for step in steps:
            runner.launch(step)
            last.result()
            rows = range(len(step.outputs))
            last = runner.draw([Draw(row, row, sampling, size) for row in rows])
        assert all(drawn.token >= 0 for drawn in last.result()), "the logits are not finite"

    def prompt(pages, length):
        tokens, chunk = random_tokens(shape, length, pages[0]), config.max_num_batched_tokens
        spans = [Span(pages, at, tokens[at : at + chunk]) for at in range(0, length, chunk)]
        return [Step([span], [span.rows - 1] if span is spans[-1] else []) for span in spans]

    def step_seconds(batch, **sampling):
        steps = [Step(batch, range(sum(span.rows for span in batch)))] * args.steps
        return seconds(partial(run, steps, **sampling), args.repeats) / args.steps

    for length in args.prompts:
        work = partial(run, prompt(range(pages_for(length)), length))
        ours, theirs = seconds(work, args.repeats), torch_seconds(1, length, 0)
        report(
            args,
            f"A prompt of {length}: {length / ours:.0f} tokens/s, {theirs / ours:.0%} of torch's "
            f"{length / theirs:.0f} (goal: 90%)",
        )
        print_profile(f"A prompt of {length}", work, 1)

    # One prompt fills the first stream's KV, and the others get copies.
    run(prompt(range(own_pages), args.context))
    streams = []
    for index, token in enumerate(random_tokens(shape, args.streams)):
        streams.append(
            Span(range(index * own_pages, (index + 1) * own_pages), args.context, [token])
        )
        if index:
            first = index * own_pages * PAGE_SIZE
            runner.copy_slots(range(args.context), range(first, first + args.context))

    tree = binary_tree(scratch_slots(config))
    root = streams[0].pages, args.context - min(16, args.context // 2), [0]  # Inside a page.
    one, many = step_seconds([Span(*root)]), step_seconds([Span(*root, tree)])
    report(
        args,
        f"A tree of {TREE_NODES}: {1e3 * many:.2f} ms, {many / one:.2f} times one row's "
        f"{1e3 * one:.2f} ms (goal: 1.15)",
    )
    print_profile("A tree", partial(run, [Step([Span(*root, tree)], range(TREE_NODES))]), 1)

    for batch in (streams[:1], streams):
        plain = step_seconds(batch, temperature=1.0)
        both = step_seconds(batch, temperature=1.0, top_k=50, top_p=0.9) / plain - 1
        alone = step_seconds(batch, temperature=1.0, top_p=0.9) / plain - 1
        report(
            args,
            f"top_k and top_p, {len(batch)} at once: add {both:.1%} to {1e3 * plain:.2f} ms, and "
            f"top_p alone {alone:.1%} (goal: under 3%)",
        )
    remember(args, "step", plain)
    remember(args, "torch step", torch_seconds(args.streams, 1, args.context))
    work = partial(run, [Step(streams, range(args.streams))] * args.steps, temperature=1.0)
    print_profile(f"{args.streams} streams", work, args.steps)


def binary_tree(slots):
    branches = []
    for node, slot in enumerate(slots[: TREE_NODES - 1]):
        ancestors = branches[node // 2 - 1].slots if node > 1 else []
        branches.append(Branch(node, [*ancestors, slot]))
    return branches


def write_checkpoint(args):
    shapes.write_config(Path(args.folder, "model"), shapes.shape_of(args))
    shapes.write_weights(Path(args.folder, "model"), shapes.shape_of(args))


def server(args):
    """`surefoot serve` with its defaults, on the files of `write_checkpoint`."""
    shape, folder = shapes.shape_of(args), Path(args.folder, "model")
    files = list(folder.glob("*.safetensors"))
    reading = once(lambda: [len(load_file(file, shapes.DEVICE)) for file in files])
    torch.cuda.empty_cache()

    flags = ["--quantization", args.quantization] if args.quantization else []
    flags += ["--device", "cuda", "--dtype", args.dtype, "--port", "{port}"]
    target = Target(
        "surefoot", shlex.join([sys.executable, "-m", "surefoot", "serve", str(folder), *flags])
    )
    with open_server(target, model=None, api_key=None, timeout=600, logs=None) as opened:
        ready, url = opened.ready_seconds, f"http://127.0.0.1:{opened.process.args[-1]}"
        report(
            args,
            f"Ready: {ready - reading:.1f} s, beside {reading:.1f} s to read the weights "
            "(goal: 15 s)",
        )
        # The difference of two runs holds only steps in which all streams decode.
        few = max(1, args.tokens // 4)
        length = args.context - few - args.tokens // 2
        prompts = [random_tokens(shape, length, seed) for seed in range(args.streams)]
        short, long = (
            seconds(partial(stream_all, url, prompts, count), args.repeats)
            for count in (few, few + args.tokens)
        )
    step, theirs = (long - short) / args.tokens, recall(args, "torch step")
    report(
        args,
        f"{args.streams} streams through HTTP: {1e3 * step:.2f} ms a step, {step / theirs:.2f} "
        f"times torch's {1e3 * theirs:.2f} ms (goal: 1.1); the GPU idle "
        f"{1 - recall(args, 'step') / step:.0%} (goal: under 5%)",
    )


def stream_all(url, prompts, count):
    """Sampled, since a random model's greedy text repeats, and lookup would draft it."""
    fields = {"max_tokens": count, "ignore_eos": True, "temperature": 1, "stream": True}
    fields["stream_options"] = {"include_usage": True}
    opener = build_opener(ProxyHandler({}))

    def stream(prompt):
        body = json.dumps(fields | {"prompt": prompt}).encode()
        request = Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
        with opener.open(request) as reply:
            last = reply.read().rsplit(b"data: ", 2)[1]
        assert json.loads(last)["usage"]["completion_tokens"] == count, last

    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(stream, prompts))


PARTS = {
    "stream": one_stream,
    "passes": passes,
    "checkpoint": write_checkpoint,
    "server": server,
    "experts": partial(one_stream, experts=True),
    **{kind: partial(one_stream, kind=kind) for kind in ("int4", "int8", "fp8")},
}

if __name__ == "__main__":
    PARTS[sys.argv[1]](Namespace(**json.loads(sys.argv[2])))
