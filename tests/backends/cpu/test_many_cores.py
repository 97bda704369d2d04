"""Counts the tasks and the barriers that 64 threads get, since the tests seldom have the cores."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from surefoot.backends.cpu import isa as instruction_sets
from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.ops import Convolution, Experts, LinearAttention, Routing
from surefoot.checkpoints import open_checkpoint
from surefoot.core.batch import PAGE_SIZE, Span, pages_for
from surefoot.models import load_model
from surefoot.models.caches import Caches

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"
THREADS, LONGEST = 64, 8192
# With one layer, and a small part of the vocabulary.
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 1,
    "vocab_size": 2048,
    "max_position_embeddings": LONGEST,
}


@pytest.fixture
def backend():
    return CpuBackend("bfloat16", instruction_sets.supported()[0], THREADS)


def barriers(backend, work):
    """The number of tasks before each barrier. A loop of one task runs on the caller, with none."""
    return [size for size in backend._machine.loop_sizes(work) if size > 1]


@pytest.mark.slow
def test_one_row_of_llama_8b_has_six_barriers_a_layer_and_work_for_all(backend, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    model = load_model(open_checkpoint(str(tmp_path)), backend, max_model_len=LONGEST, dummy=True)
    pages = range(pages_for(LONGEST))
    run = model.compile(Caches(backend, model.keeps, len(pages), scratch=0).layers, 1, eager=False)

    # Up to 256 positions, a task is one query head. From 2,048 on, no KV is read twice.
    for context, attention in {100: 32, 300: 64, 1000: 64, 2048: 64, LONGEST: 256}.items():
        step = [Span(pages, context - 1, [0])]

        sizes = barriers(backend, lambda step=step: model.logits(run(step), [0]))

        qkv, kv_heads, output, gate_up, down, logits = 192, 8, 128, 896, 128, 64
        assert sizes == [qkv, kv_heads, attention, output, gate_up, down, logits], context


def test_a_rows_experts_share_two_barriers_of_matmuls(backend):
    """Qwen3-30B-A3B's eight experts, with fewer inputs."""
    up = backend.matrix(torch.zeros(2 * 768, 32), activation="silu", gated=True)
    experts = Experts([up] * 16, [backend.matrix(torch.zeros(2048, 768))] * 16)
    routes = backend.route(torch.randn(1, 16), Routing(8, renormalize=True))

    sizes = barriers(backend, lambda: backend.experts(torch.zeros(1, 32), routes, experts))

    assert sizes == [8 * 48, 8 * 64]


def test_one_row_of_a_recurrent_layer_has_work_for_all(backend):
    """Qwen3-Next's gated delta rule."""
    heads = torch.ones(32)
    layers = (
        Convolution(torch.ones(4, 8192)),
        LinearAttention("delta", 32, 16, 128, 128, -heads, heads),
    )
    taps, state = (backend.recurrent_cache(layer, 1, PAGE_SIZE) for layer in layers)

    def forward(rows):
        qkv = backend.convolve(torch.ones(1, 8192), rows, taps)
        return backend.linear_attention(qkv, torch.ones(1, 64), rows, state)

    run = backend.compile(forward, 1, eager=True)
    sizes = barriers(backend, lambda: run([Span([0], 0, [0])]))

    assert len(sizes) == 2 and min(sizes) >= THREADS


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_each_task_runs_once_while_threads_come_and_go(tmp_path):
    sources, binary = [HERE / "stress_pool.cpp", CSRC / "base/pool.cpp"], tmp_path / "stress"
    subprocess.run(
        ["g++", "-std=c++20", "-pthread", f"-I{CSRC}", *sources, "-o", binary], check=True
    )

    assert subprocess.run([binary], timeout=120, check=False).returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_threads_stay_on_the_cpus_of_their_nodes():
    allowed, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
    first, last = [min(allowed)], [max(allowed)]

    machine = instruction_sets.kernels("portable").Machine(3, [first, first, last])

    def masks():
        started = set(os.listdir("/proc/self/task")) - before
        return sorted(sorted(os.sched_getaffinity(int(thread))) for thread in started)

    deadline = time.monotonic() + 10
    while masks() != [first, last] and time.monotonic() < deadline:
        time.sleep(0.01)
    assert masks() == [first, last]
    assert os.sched_getaffinity(0) == allowed
    del machine
