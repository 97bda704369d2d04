"""Runs this folder's tests on a GPU, without pytest. `make test-gpu` calls it."""

import argparse
import functools
import importlib.util
import multiprocessing
import os
import sys
import time
import traceback
import types
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path
from random import Random
from unittest import SkipTest

import torch

ROOT = Path(__file__).resolve().parents[3]
# The others need no GPU, and run under pytest alone.
MODULES = ["matmul", "attention", "sampler", "graphs", "models", "hardware"]
_BYTES_PER_JOB = 4 << 30
_BATCH = 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the tests whose names hold one of these")
    parser.add_argument("--jobs", type=int, help="processes [by the cores and the GPU's memory]")
    args = parser.parse_args()
    prepare()
    from surefoot.backends.cuda.check import PROBES
    from surefoot.core.errors import SurefootError
    from tests.backends.cuda import support

    # Most of the time goes to compiling, which the processes share through Triton's cache.
    on_gpu = support.ON_GPU and torch.cuda.is_available()
    room = torch.cuda.mem_get_info()[0] // _BYTES_PER_JOB if on_gpu else 1
    jobs = args.jobs or max(1, min(room, len(os.sched_getaffinity(0))))
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), prepare) as pool:
        each = pool.map if jobs > 1 else map
        if on_gpu:
            list(each(compile_probe, product(PROBES, support.PRECISIONS)))
        try:
            print(support.opened("float16").isa, flush=True)
        except SurefootError as error:
            return str(error)
        if not importlib.util.find_spec("llguidance"):
            print("llguidance is not installed, so the combinations leave out grammars.")

        names = [name for name in collect() if any(word in name for word in args.words or [""])]
        # Neighbours share a model, which one process keeps, and kernels, which two at once would
        # both compile.
        batches = [names[at : at + _BATCH] for at in range(0, len(names), _BATCH)]
        Random(0).shuffle(batches)
        counts = sum(each(run_batch, batches), Counter())
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "skipped", "failed")))
    return int(counts["failed"] > 0 or not counts["passed"])


def prepare():
    os.environ["HF_HUB_OFFLINE"] = "1"
    torch.set_num_threads(1)
    sys.path[:] = [str(ROOT / "src"), *sys.path, str(ROOT / "scripts/standins")]
    sys.modules["tests"] = types.ModuleType("tests")  # Some packages install one of their own.
    sys.modules["tests"].__path__ = [str(ROOT / "tests")]


@functools.cache
def collect():
    from tests.backends.cuda.support import case_id

    return {
        f"{module}::{name}[{case_id(case)}]": functools.partial(test, **case)
        for module in MODULES
        for name, test in vars(
            importlib.import_module(f"tests.backends.cuda.test_{module}")
        ).items()
        if name.startswith("test_")
        for case in getattr(test, "cases", [{}])
    }


def compile_probe(case):
    """Or every process would compile the whole self-check, which also reports what fails here."""
    from surefoot.backends.cuda.backend import CudaBackend
    from surefoot.backends.cuda.check import PROBES
    from surefoot.backends.cuda.device import Gpu

    name, precision = case
    with suppress(Exception):
        list(PROBES[name](CudaBackend(precision, Gpu(0))))


def run_batch(names):
    return Counter(map(run, names))


def run(name):
    started, outcome, note = time.monotonic(), "passed", ""
    try:
        collect()[name]()
    except SkipTest as reason:
        outcome, note = "skipped", f": {reason}"
    except Exception:
        outcome, note = "failed", f"\n{traceback.format_exc()}"
    print(f"{outcome} {name} ({time.monotonic() - started:.1f} s){note}", flush=True)
    return outcome


if __name__ == "__main__":
    sys.exit(main())
