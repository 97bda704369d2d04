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
from pathlib import Path
from unittest import SkipTest

import torch

ROOT = Path(__file__).resolve().parents[2]
# The others need no GPU, and run under pytest alone.
MODULES = ["matmul", "attention", "sampler", "graphs", "models", "hardware"]
_BYTES_PER_JOB = 10 << 30


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the tests whose names hold one of these")
    parser.add_argument("--jobs", type=int, help="processes [by the cores and the GPU's memory]")
    args = parser.parse_args()
    prepare()
    from surefoot.core.errors import SurefootError
    from tests.cuda import support

    try:
        print(support.opened("float16").isa, flush=True)
    except SurefootError as error:
        return str(error)
    if not importlib.util.find_spec("llguidance"):
        print("llguidance is not installed, so the combinations leave out grammars.")

    names = [name for name in collect() if any(word in name for word in args.words or [""])]
    # Most of the time goes to compiling, which the processes share through Triton's cache.
    room = torch.cuda.mem_get_info()[0] // _BYTES_PER_JOB if support.ON_GPU else 1
    jobs = args.jobs or min(room, len(os.sched_getaffinity(0)))
    counts = Counter()
    with ProcessPoolExecutor(max(jobs, 1), multiprocessing.get_context("spawn"), prepare) as pool:
        counts.update((pool.map if jobs > 1 else map)(run, names))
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
    from tests.cuda.support import case_id

    return {
        f"{module}::{name}[{case_id(case)}]": functools.partial(test, **case)
        for module in MODULES
        for name, test in vars(importlib.import_module(f"tests.cuda.test_{module}")).items()
        if name.startswith("test_")
        for case in getattr(test, "cases", [{}])
    }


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
