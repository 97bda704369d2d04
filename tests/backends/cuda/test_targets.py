"""Compiling ahead of time. It runs beside the other tests, so this file comes last."""

import importlib
import json
import pkgutil
import re
from collections import defaultdict
from pathlib import Path

import pytest

from surefoot.backends.cuda import kernels
from tests.backends.cuda.compile_ahead import ARCHITECTURES, SHARED_BYTES

pytestmark = pytest.mark.timeout(3600)


def all_kernels():
    """The Triton functions that no other one calls."""
    names = (f"{kernels.__name__}.{each.name}" for each in pkgutil.iter_modules(kernels.__path__))
    source = "".join(Path(importlib.import_module(name).__file__).read_text() for name in names)
    functions = set(re.findall(r"^def (\w+)\(", source, re.MULTILINE))
    return functions - set(re.findall(r"(?:overlap\.|(?<!def )(?<![.\w]))(\w+)\(", source))


def test_every_kernel_compiles_for_every_gpu_within_its_shared_memory(compiler):
    process, log, extent = compiler
    assert process.wait() == 0, log.read_text()[-5000:]
    results = [json.loads(line) for line in log.read_text().splitlines() if line.startswith("{")]

    for architecture in ARCHITECTURES[extent]:
        limit = SHARED_BYTES[architecture]
        compiled = [each for each in results if each["architecture"] == architecture]
        assert {each["kernel"] for each in compiled} == all_kernels()
        assert [each for each in compiled if each["shared"] > limit or not each["bytes"]] == []

        # Hopper starts a kernel early. Until it has waited it may read only the plan, like `scan`.
        early = {(each["kernel"], access) for each in compiled for access in each["early"]}
        assert architecture < 90 or early == {("scan", "ld")}

        # A tile must not change the order of a sum: neither by another instruction of the tensor
        # cores, nor by dealing columns to threads in runs of another width.
        ways = defaultdict(set)
        for each in compiled:
            if each["kernel"] in ("multiply", "scan") and each["precision"] != "torch.float32":
                assert each["instructions"] == ["wgmma.mma" if architecture == 90 else "mma.sync"]
                ways[each.get("KIND", "attention")].add(tuple(each["widths"]))
        assert ways.keys() == {"float", "int4", "int8", "fp8", "attention"}
        assert all(len(widths) == 1 for widths in ways.values()), ways
