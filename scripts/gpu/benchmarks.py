"""The parts of the benchmark. `run.py` gives each a process: `benchmarks.py NAME OPTIONS_AS_JSON`.

Each goal is a ratio to something measured on the same GPU in the same run.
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
from msgspec.structs import replace
from safetensors.torch import load_file
from timing import bandwidth, once, print_profile, seconds

from surefoot import LLM, SamplingParams
from surefoot.bench.servers import Target, open_server
from surefoot.core.batch import PAGE_SIZE, ZERO_STATE, Branch, Replay, Span, Step, pages_for
from surefoot.core.config import EngineConfig, scratch_pages, scratch_slots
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
    shape = shapes.shape_of(args, shapes.QWEN3_30B_A3B if experts else shapes.LLAMA_3_1_8B)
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


class Passes:
    """The worker alone, with two steps in flight. Stream `i` has state `i`, if there are states."""

    def __init__(self, args, shape):
        self._args, self._shape, self._own_pages = args, shape, pages_for(args.context + 1)
        pool = max(args.streams * self._own_pages, pages_for(max(args.prompts)))
        config = EngineConfig(
            **dummy_model(args, shape, args.quantization),
            max_total_tokens=pool * PAGE_SIZE,
            max_num_seqs=args.streams,
            max_mamba_cache_size=args.streams,
        )
        worker = LocalWorker(config)
        self.config, self._runner = worker.info.config, worker.target

    def run(self, steps, replays=(), **settings):
        runner, sampling = self._runner, Sampling(**settings)
        last = runner.draw([])
        for step in steps:
            runner.launch(step)
            last.result()
            rows = range(len(step.outputs))
            last = runner.draw([Draw(row, row, sampling, runner.vocab_size) for row in rows])
            runner.replay(replays)
        assert all(drawn.token >= 0 for drawn in last.result()), "the logits are not finite"

    def step_seconds(self, batch, **settings):
        args, step = self._args, Step(batch, range(sum(span.rows for span in batch)))
        work = partial(self.run, [step] * args.steps, **settings)
        return seconds(work, args.repeats) / args.steps

    def prompt(self, length, states=1):
        """The first stream's steps. The first `states` streams all get its last state."""
        tokens, chunk = random_tokens(self._shape, length), self.config.max_num_batched_tokens
        steps, pages = [], self._pages(0, pages_for(length))
        for at in range(0, length, chunk):
            count, is_last = min(chunk, length - at), at + chunk >= length
            saves = [(count, slot) for slot in reversed(range(states if is_last else 1))]
            state = 0 if at else ZERO_STATE
            span = Span(pages, at, tokens[at : at + chunk], state=state, saves=saves)
            steps.append(Step([span], [count - 1] if is_last else []))
        return steps

    def streams(self):
        """One prompt fills the first stream's KV, and the others get copies."""
        context, spans = self._args.context, []
        self.run(self.prompt(context, self._args.streams))
        for index, token in enumerate(random_tokens(self._shape, self._args.streams)):
            pages = self._pages(index * self._own_pages, self._own_pages)
            spans.append(Span(pages, context, [token], state=index, saves=[(1, index)]))
            if index:
                source, target = (span.pages[0] * PAGE_SIZE for span in (spans[0], spans[-1]))
                self._runner.copy_slots(
                    range(source, source + context), range(target, target + context)
                )
        return spans

    def tree(self, stream, title):
        """The seconds of one row, and of a tree with the replay of its deepest path."""
        root = replace(stream, start=stream.start - min(16, stream.start // 2))  # Inside a page.
        tree = replace(root, branches=binary_tree(scratch_slots(self.config)))
        replays = [Replay(tree.state, tree.branches[-1].slots)]
        both = self.step_seconds([root]), self.step_seconds([tree], replays=replays)
        print_profile(title, partial(self.run, [Step([tree], range(tree.rows))], replays), 1)
        return both

    def profile(self, batch, title):
        steps = [Step(batch, range(len(batch)))] * self._args.steps
        print_profile(title, partial(self.run, steps, temperature=1.0), len(steps))

    def _pages(self, first, count):
        first += scratch_pages(self.config)
        return range(first, first + count)


def passes(args):
    shape = shapes.shape_of(args)
    model = Passes(args, shape)
    step_seconds, isa = model.step_seconds, model.config.isa
    report(args, f"{isa}, torch {torch.__version__}, {args.quantization or args.dtype}")
    torch_seconds = partial(baseline.step_seconds, shape, args.dtype, repeats=args.repeats)

    for length in args.prompts:
        work = partial(model.run, model.prompt(length))
        ours, theirs = seconds(work, args.repeats), torch_seconds(1, length, 0)
        report(
            args,
            f"A prompt of {length}: {length / ours:.0f} tokens/s, {theirs / ours:.0%} of torch's "
            f"{length / theirs:.0f} (goal: 90%)",
        )
        print_profile(f"A prompt of {length}", work, 1)

    streams = model.streams()
    one, many = model.tree(streams[0], "A tree")
    report(
        args,
        f"A tree of {TREE_NODES}: {1e3 * many:.2f} ms, {many / one:.2f} times one row's "
        f"{1e3 * one:.2f} ms (goal: 1.15)",
    )
    remember(args, "tree", many / one)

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
    model.profile(streams, f"{args.streams} streams")


def hybrid(args):
    """Mostly for its profiles, which show what the recurrent kernels take of a step."""
    model, length = Passes(args, shapes.hybrid_shape(args)), args.prompts[0]
    work = partial(model.run, model.prompt(length))
    report(args, f"Hybrid, a prompt of {length}: {1e3 * seconds(work, args.repeats):.1f} ms")
    print_profile(f"Hybrid, a prompt of {length}", work, 1)

    streams = model.streams()
    one, many = model.tree(streams[0], "Hybrid, a tree")
    report(
        args,
        f"Hybrid, a tree of {TREE_NODES} and its replay: {many / one:.2f} times one row's "
        f"{1e3 * one:.2f} ms, and {many / one / recall(args, 'tree'):.2f} times the dense model's "
        "ratio (goal: 1.2)",
    )
    model.profile(streams[:1], "Hybrid, one stream")
    model.profile(streams, f"Hybrid, {args.streams} streams")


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
    "hybrid": hybrid,
    "checkpoint": write_checkpoint,
    "server": server,
    "experts": partial(one_stream, experts=True),
    **{kind: partial(one_stream, kind=kind) for kind in ("int4", "int8", "fp8")},
}

if __name__ == "__main__":
    PARTS[sys.argv[1]](Namespace(**json.loads(sys.argv[2])))
