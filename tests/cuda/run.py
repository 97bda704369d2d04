"""Runs this folder's tests on a GPU, without pytest: `python tests/cuda/run.py [WORD...]`.

With words, only the tests whose names hold one of them run.
"""

import importlib.util
import os
import sys
import time
import traceback
import types
from pathlib import Path
from unittest import SkipTest

ROOT = Path(__file__).resolve().parents[2]
# The others need no GPU, and run under pytest alone.
MODULES = ["matmul", "attention", "sampler", "graphs", "models", "hardware"]


def main(words):
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.path[:] = [str(ROOT / "src"), *sys.path, str(ROOT / "scripts/standins")]
    sys.modules["tests"] = types.ModuleType(
        "tests"
    )  # Some packages install a `tests` of their own.
    sys.modules["tests"].__path__ = [str(ROOT / "tests")]
    from surefoot.core.errors import SurefootError
    from tests.cuda import support

    try:
        print(support.opened("float16").isa, flush=True)
    except SurefootError as error:
        return str(error)

    if not importlib.util.find_spec("llguidance"):
        print("llguidance is not installed, so the combinations leave out grammars.")

    counts = {"passed": 0, "skipped": 0, "failed": 0}
    for name, test, case in collect():
        if not words or any(word in name for word in words):
            started, outcome, note = time.monotonic(), "passed", ""
            try:
                test(**case)
            except SkipTest as reason:
                outcome, note = "skipped", f": {reason}"
            except Exception:
                outcome, note = "failed", f"\n{traceback.format_exc()}"
            counts[outcome] += 1
            print(f"{outcome} {name} ({time.monotonic() - started:.1f} s){note}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return int(counts["failed"] > 0 or not counts["passed"])


def collect():
    from tests.cuda.support import case_id

    for module in MODULES:
        for name, test in vars(importlib.import_module(f"tests.cuda.test_{module}")).items():
            for case in getattr(test, "cases", [{}]) if name.startswith("test_") else ():
                yield f"{module}::{name}[{case_id(case)}]", test, case


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
