"""The kernels' machine code, for GPUs that are not here."""

import importlib
import json
import os
import pkgutil
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from surefoot.backends.cuda import kernels
from tests.backends.cuda import compile_ahead
from tests.backends.cuda.support import needs_interpreter

pytestmark = [needs_interpreter, pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module", params=compile_ahead.SHARED_BYTES)
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def compiled(architecture, request):
    extent = "all" if request.config.getoption("--thorough") else "some"
    if architecture not in compile_ahead.ARCHITECTURES[extent]:
        pytest.skip("needs --thorough")
    command = [sys.executable, compile_ahead.__file__, extent, str(architecture)]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def all_kernels():
    """The Triton functions that no other one calls."""
    names = (f"{kernels.__name__}.{each.name}" for each in pkgutil.iter_modules(kernels.__path__))
    source = "".join(Path(importlib.import_module(name).__file__).read_text() for name in names)
    functions = set(re.findall(r"^def (\w+)\(", source, re.MULTILINE))
    return functions - set(re.findall(r"(?:overlap\.|(?<!def )(?<![.\w]))(\w+)\(", source))


def test_every_kernel_compiles_within_the_shared_memory(compiled, architecture):
    limit = compile_ahead.SHARED_BYTES[architecture]
    assert {each["kernel"] for each in compiled} == all_kernels()
    assert [each for each in compiled if each["shared"] > limit or not each["bytes"]] == []

    # Hopper starts a kernel early. Before it waits, only attention may read, for its work lists.
    early = {(each["kernel"], access) for each in compiled for access in each["early"]}
    assert architecture < 90 or early == {("paged_attention", "ld")}


def on_tensor_cores(compiled):
    return [
        each
        for each in compiled
        if each["kernel"] in ("matmul", "paged_attention") and each["precision"] != "torch.float32"
    ]


def test_no_tile_changes_the_order_of_a_sum(compiled, architecture):
    """Neither by another instruction, nor by another layout of the columns among threads."""
    ways = defaultdict(set)
    for each in on_tensor_cores(compiled):
        # Hopper's instruction takes 64 queries. A layer of attention has one size of tile.
        is_wide = architecture == 90 and each.get("QUERIES", 64) == 64
        assert each["instructions"] == ["wgmma.mma" if is_wide else "mma.sync"]
        layer = tuple(each.get(key) for key in ("stored", "HEAD_DIM", "LATENT_DIM"))
        ways[each.get("KIND", layer)].add(tuple(each["widths"]))
    attention = {("torch.bfloat16", 128, 0), ("torch.uint8", 64, 512)}
    assert ways.keys() >= {"float", "int4", "int8", "fp8", "fp4", *attention}
    assert all(len(widths) == 1 for widths in ways.values()), ways


def test_a_decode_dequantizes_in_pairs_and_in_registers(compiled):
    most = {"int4": 4.5, "int8": 6.5, "fp8": 6, "fp4": 5.5}  # Instructions per weight, in all.
    decodes = [e for e in on_tensor_cores(compiled) if e.get("KIND") in most and e["ROWS"] == 16]
    assert {each["KIND"] for each in decodes} == most.keys()
    for each in decodes:
        weights = each["OUTPUTS"] * each["BLOCK"] / (32 * each["num_warps"])
        assert 0 < sum(each["loop"].values()) <= most[each["KIND"]] * weights, each
        assert not {"F2FP", "STS", "STL", "LDL"} & each["loop"].keys(), each


def test_the_sums_that_wait_for_other_leaves_spill_only_outside_the_loop(compiled):
    in_turn = [e for e in on_tensor_cores(compiled) if len(e.get("STARTS", ())) == 8]
    assert any(each["ROWS"] == 128 for each in in_turn)
    for each in in_turn:
        assert each["loop"] and not {"STL", "LDL"} & each["loop"].keys(), each


def test_attention_spills_nothing_in_its_loop_over_the_kv(compiled):
    scans = [each for each in on_tensor_cores(compiled) if each.get("PATHS") is False]
    assert scans
    for each in scans:
        assert each["loop"] and not {"STL", "LDL"} & each["loop"].keys(), each


def test_one_kernel_scans_chains_trees_and_replays_with_the_state_in_registers(compiled):
    scans = [each for each in compiled if each["kernel"] == "scan_states"]
    assert len(scans) == len(compile_ahead.RECURRENT)
    for each in scans:
        # A value is decayed, changed and read once, and once more by the delta rule.
        least = (3 + each["DELTA"]) * each["COLUMNS"] * each["KEY_DIM"] // 32
        assert least <= sum(each["loop"].values()) <= 2 * least, each
        assert not each["spills"] and "LDG" not in each["loop"], each  # Inputs are prefetched.
