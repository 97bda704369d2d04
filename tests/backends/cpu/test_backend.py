"""Starting the CPU backend, and replaying on it."""

import os

import pytest
import torch

from surefoot.backends import open_backend
from surefoot.backends.cpu import isa as instruction_sets
from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.cpu.start import agrees_with_portable
from surefoot.backends.cpu.threads import default_threads
from surefoot.core.batch import Span
from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_every_supported_set_passes_the_check_at_start(isa, precision):
    assert agrees_with_portable(precision, isa)


@pytest.mark.parametrize("op", ["linear", "attention", "linear_attention"])
def test_the_check_at_start_notices_wrong_kernels(monkeypatch, op):
    fastest = instruction_sets.supported()[0]
    if fastest == "portable":
        pytest.skip("this CPU runs only the portable kernels")
    right = getattr(CpuBackend, op)
    monkeypatch.setattr(
        CpuBackend,
        op,
        lambda self, *args: right(self, *args) * (1.06 if self.isa == fastest else 1),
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
