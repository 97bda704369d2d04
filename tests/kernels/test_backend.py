"""Starting the CPU backend, replaying on it, and what its bindings refuse."""

import os

import pytest
import torch

from surefoot.backends import open_backend
from surefoot.backends.cpu import isa as instruction_sets
from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.cpu.start import agrees_with_portable
from surefoot.backends.cpu.threads import default_threads
from surefoot.backends.ops import Attention
from surefoot.backends.weights import Quantized
from surefoot.core.batch import Branch, Span
from surefoot.core.config import EngineConfig
from surefoot.core.draws import Draw, Report, Sampling
from surefoot.core.errors import ConfigError


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_every_supported_set_passes_the_check_at_start(isa, precision):
    assert agrees_with_portable(precision, isa)


def test_the_check_at_start_notices_wrong_kernels(monkeypatch):
    fastest = instruction_sets.supported()[0]
    if fastest == "portable":
        pytest.skip("this CPU runs only the portable kernels")
    linear = CpuBackend.linear
    monkeypatch.setattr(
        CpuBackend,
        "linear",
        lambda self, *args: linear(self, *args) * (1.05 if self.isa == fastest else 1),
    )

    assert not agrees_with_portable.__wrapped__("float32", fastest)


def test_a_set_that_fails_the_check_is_passed_over_with_a_warning(monkeypatch, caplog):
    monkeypatch.delenv("SUREFOOT_ISA", raising=False)
    monkeypatch.setattr(instruction_sets, "supported", lambda: ["avx512", "avx2", "portable"])

    assert instruction_sets.choose(lambda name: name != "avx512") == "avx2"
    assert "avx512 kernels disagree" in caplog.text


def test_the_environment_names_the_set_and_an_impossible_one_is_refused(monkeypatch):
    monkeypatch.setenv("SUREFOOT_ISA", "portable")
    assert open_backend(EngineConfig(model=""), "float32").isa == "portable"

    monkeypatch.setenv("SUREFOOT_ISA", "mmx")
    with pytest.raises(ConfigError, match=r"'mmx'.*portable"):
        open_backend(EngineConfig(model=""), "float32")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"a/b/cpu.max": "max 100000"}, 16),
        ({"a/b/cpu.max": "200000 100000"}, 2),
        ({"a/b/cpu.max": "800000 100000", "a/cpu.max": "350000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_threads_follow_cores_affinity_and_quota(tmp_path, monkeypatch, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/self/cgroup"] = "4:cpu,cpuacct:/docker/x\n3:memory:/docker/x\n0::/a/b\n"
    for cpu in range(64):
        siblings = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        files[siblings] = f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)), raising=False)

    assert default_threads(tmp_path) == expected


def test_a_replay_reuses_buffers_and_equals_the_eager_pass(isa):
    backend = CpuBackend("bfloat16", isa, 8)  # More threads than cores must not stall or race.
    table, norm = backend.matrix(torch.randn(300, 300) / 17), torch.rand(300)
    buffers = set()

    def forward(rows):
        first = x = backend.embed(table, rows)
        for _ in range(30):
            x = backend.linear(backend.rms_norm(x, norm, 1e-5), table, residual=x)
            buffers.add(x.data_ptr())
        return backend.add(x, first)

    replay = backend.compile(forward, max_rows=32, eager=False)
    assert len(buffers) <= 3
    eager = backend.compile(forward, max_rows=32, eager=True)
    for rows in (32, 1, 7):
        batch, before = [Span([0], 0, range(rows))], backend.progress()
        assert torch.equal(replay(batch), eager(batch))
        assert backend.progress() >= before + 2 * 62


def test_a_forked_child_can_drop_the_backend():
    backend = CpuBackend("float32", "portable", 4)
    backend.linear(torch.zeros(1, 8), backend.matrix(torch.zeros(320, 8)))

    if (child := os.fork()) == 0:
        del backend
        os._exit(0)

    assert os.waitpid(child, 0)[1] == 0


def test_progress_shows_within_one_long_op():
    backend = CpuBackend("float32", "portable", 1)
    matrix, before = backend.matrix(torch.zeros(3200, 8)), backend.progress()

    backend.linear(torch.zeros(1, 8), matrix)

    assert backend.progress() >= before + 100


@pytest.mark.parametrize(
    ("span", "complaint"),
    [
        (Span([0], 0, [10]), "outside the vocabulary"),
        (Span([0], 0, [-1]), "negative"),
        (Span([2], 0, [1]), "outside the KV"),
        (Span([-1], 0, [1]), "out of range"),
        (Span([0], 32, [1]), "do not cover"),
        (Span([0, 1], 40, [1]), "past the limit"),
        (Span([0], 0, [1] * 9), "more rows"),
        (Span([0], 0, [1], [Branch(1, [64])]), "outside the KV"),
        (Span([0], 0, [1], [Branch(1, [])]), "needs a span and a slot"),
    ],
)
def test_a_batch_that_reaches_out_of_bounds_is_refused(span, complaint):
    backend = CpuBackend("float32", "portable", 1)
    table, cache = backend.matrix(torch.randn(10, 24)), backend.kv_cache(2, 1, 8)
    layer = Attention(1, 1, 8, 1.0, rope=torch.ones(40, 2, 4))
    run = backend.compile(
        lambda rows: backend.attention(backend.embed(table, rows), rows, cache, layer), 8, False
    )

    with pytest.raises(ValueError, match=complaint):
        run([span])
    assert run([Span([0], 0, [1])]).isfinite().all()


def test_shapes_and_indices_that_do_not_fit_are_refused():
    backend = CpuBackend("float32", "portable", 1)
    x, values = torch.zeros(2, 8), torch.zeros(4, 64, dtype=torch.uint8)
    matrix = backend.matrix(torch.zeros(4, 8))
    far = Quantized("int4", values, torch.ones(4, 1), 64, order=torch.arange(64, dtype=torch.int32))
    mistakes = [
        lambda: backend.linear(torch.zeros(2, 9), matrix),
        lambda: backend.linear(x, matrix, residual=torch.zeros(1, 4)),
        lambda: backend.linear(x, backend.matrix(far)),
        lambda: backend.rms_norm(x, torch.ones(7), 0.0),
        lambda: backend.matrix(torch.zeros(4, 8), torch.zeros(3)),
        lambda: backend.matrix(Quantized("int4", values, torch.ones(4, 1), 32)),
        lambda: backend.matrix(Quantized("int4", values, torch.ones(4, 4), 16)),
        lambda: backend.copy_slots([backend.kv_cache(1, 1, 8)], [0], [32]),
        lambda: backend.draw(x, [Draw(2, 0, Sampling(), 8)]),
        lambda: backend.draw(x, [Draw(0, 0, Sampling(), 8, report=Report(token_ids=[8]))]),
        lambda: backend.score(x, [0], [8], Report()),
    ]
    for mistake in mistakes:
        with pytest.raises(ValueError):
            mistake()
