"""The GPU tests that matter most, and then the benchmark, within a time limit.

`make gpu` runs it. Each part has a process of its own, so one that fails or hangs takes no other
with it. While the tests run, other processes compile the benchmark's kernels, on one layer.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

BEGUN = time.monotonic()
HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PARTS = [
    "stream",
    "passes",
    "server",
    "int4",
    "fp8",
    "hybrid",
    "experts",
]  # The most important first.
TESTS_SHARE = 0.42  # Of the time. The compiling for the benchmark must end by then too.
PART_SHARE = 0.22  # The most that one part of the benchmark may take.
SIZES = {"context": 512, "prompts": [2048, 16384], "streams": 256, "tokens": 128, "steps": 8}
TINY_SIZES = {"context": 4, "prompts": [5], "streams": 2, "tokens": 2, "steps": 1}


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tests", default="", metavar="ARGS", help="more arguments for pytest")
    add("--no-tests", action="store_true")
    add("--parts", nargs="+", choices=[*PARTS, "int8"], default=PARTS, help="of the benchmark")
    add("--seconds", type=float, default=450, help="the time limit [450]")
    add("--layers", type=int, help="fewer, for a smaller GPU")
    add("--repeats", type=int, default=3, help="[3]")
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    add("--quantization", choices=["int8", "int4"], help="for the `passes`, `hybrid` and `server`")
    add("--tiny", action="store_true", help="tiny sizes under Triton's interpreter, without a GPU")
    args = parser.parse_args()
    vars(args).update(TINY_SIZES | {"dtype": "float16", "repeats": 1} if args.tiny else SIZES)
    return args


def missing_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["cuda"]]
    needed = map(Requirement, [*needed, "pytest", "pytest-timeout", "pytest-xdist"])
    names = {canonicalize_name(r.name) for r in needed if not r.marker or r.marker.evaluate()}
    return sorted(names - {canonicalize_name(each.name) for each in distributions()})


@contextmanager
def started(command, **streams):
    """The process has a group of its own, which ends with it: servers and test workers too."""
    process = subprocess.Popen(command, cwd=ROOT, start_new_session=True, **streams)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def outcome(process, deadline):
    """Wait for the process. Returns what went wrong, if anything."""
    try:
        return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else None
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # Then pytest prints its failures, and a part its stack.
        with suppress(subprocess.TimeoutExpired):
            process.wait(8)
        return "ran out of time"


def part(name, args, **changes):
    return [sys.executable, HERE / "benchmarks.py", name, json.dumps(vars(args) | changes)]


def pytest(args):
    spare_cores = len(os.sched_getaffinity(0)) - len(args.parts)
    workers = ["--numprocesses", str(min(spare_cores, 10)), "--maxschedchunk", "1"]
    chosen = ["tests/backends/cuda", "-m", "not exhaustive", *shlex.split(args.tests)]
    parallel = workers if spare_cores > 1 else []
    return [sys.executable, "-m", "pytest", "-v", "--tb=short", *parallel, *chosen]


def main(args):
    outcomes = {}

    def announce(name):
        print(f"\n[{time.monotonic() - BEGUN:.0f} s] {name}", flush=True)

    with ExitStack() as running:
        scratch = running.enter_context(tempfile.TemporaryDirectory(dir=args.folder))
        # Kernels depend on the matrices' shapes and on the rows, but not on the number of layers.
        quick = {"folder": scratch, "layers": 1, "repeats": 1, "tokens": 2, "steps": 1}
        commands = [part(name, args, **quick) for name in args.parts if name != "server"]
        commands = [] if args.tiny else commands  # The interpreter compiles nothing.
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        # If these fail, so will the part itself, and say why.
        compiling = [running.enter_context(started(command, **quiet)) for command in commands]
        waited = {}
        if "server" in args.parts:
            waited["writing the weights"] = running.enter_context(started(part("checkpoint", args)))
        announce("compiling" if args.no_tests else "tests")
        if not args.no_tests:
            waited = {"tests": running.enter_context(started(pytest(args)))} | waited
        for name, process in waited.items():
            outcomes[name] = outcome(process, BEGUN + TESTS_SHARE * args.seconds)
        for process in compiling:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(BEGUN + TESTS_SHARE * args.seconds - time.monotonic(), 0))

    for name in args.parts:
        deadline = min(time.monotonic() + PART_SHARE * args.seconds, BEGUN + args.seconds)
        if deadline <= time.monotonic():
            outcomes[name] = "had no time left"
            continue
        announce(name)
        with started(part(name, args)) as process:
            outcomes[name] = outcome(process, deadline)

    announce("summary")
    results = Path(args.folder, "results")
    print(results.read_text() if results.exists() else "", end="")
    for name, fault in outcomes.items():
        print(f"{name}: {fault or 'ok'}")
    return any(outcomes.values())


if __name__ == "__main__":
    arguments = options()
    if missing := missing_packages():
        sys.exit(f"{sys.executable} lacks these packages: {' '.join(missing)}")
    # From the checkout, so that nothing needs to be built or installed.
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1")
    os.environ["TRITON_INTERPRET"] = str(int(arguments.tiny))
    if arguments.tiny:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif subprocess.call(
        [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    ):
        sys.exit(f"{sys.executable} has no torch that sees a GPU. Set PYTHON, or pass --tiny.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the children are ended.
    with tempfile.TemporaryDirectory(prefix="surefoot-gpu-") as arguments.folder:
        sys.exit(main(arguments))
