"""Choosing the device, and sizing its pool."""

import importlib
import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
import triton

from surefoot import ConfigError, backends
from surefoot.backends.cuda import start
from surefoot.backends.cuda.device import Gpu
from surefoot.core.config import EngineConfig
from surefoot.workers.local import LocalWorker
from tests import tiny, tiny_heads
from tests.backends.cuda.devices import MetaDevice
from tests.backends.cuda.support import needs_interpreter

GIB = 2**30

pytestmark = needs_interpreter


@pytest.fixture
def machine(monkeypatch):
    """Mocks one GPU of 24 GiB, of which another process has 2."""
    gpu = SimpleNamespace(capability=(8, 6), reserved=0, peak=0, events=[])
    facts = SimpleNamespace(
        name="A10", uuid="GPU-1", shared_memory_per_block_optin=99 << 10, multi_processor_count=72
    )

    @contextmanager
    def graph(*arguments, **options):
        gpu.events.append("begin")
        yield
        gpu.events.append("end")

    played = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_capability": lambda index: gpu.capability,
        "get_device_name": lambda index: facts.name,
        "get_device_properties": lambda index: facts,
        "memory_reserved": lambda torch_device: gpu.reserved,
        "max_memory_reserved": lambda torch_device: gpu.peak,
        "mem_get_info": lambda torch_device: (22 * GIB - gpu.reserved, 24 * GIB),
        "CUDAGraph": lambda: SimpleNamespace(replay=None),
        "graph": graph,
        "device": nullcontext,
    }
    idle = [
        "set_device",
        "synchronize",
        "empty_cache",
        "reset_peak_memory_stats",
        "graph_pool_handle",
    ]
    for name, function in (played | dict.fromkeys(idle, lambda *arguments: None)).items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    exists = os.path.exists
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/dev/nvidiactl" or exists(path))
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    importlib.reload(backends)  # It remembers whether there is a GPU.
    yield gpu
    importlib.reload(backends)


def config(**settings):
    return EngineConfig(model="", **settings)


def opened(precision):
    return backends.open_backend(config(device="cuda"), precision)


def test_auto_takes_a_gpu_unless_the_instruction_set_is_a_cpus(machine):
    assert backends.uses_gpu(config()) and backends.uses_gpu(config(isa=Gpu(0).name))
    assert not backends.uses_gpu(config(isa="avx2")) and not backends.uses_gpu(config(device="cpu"))


def test_auto_says_why_it_passes_over_a_gpu(machine, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert not backends.uses_gpu(config())
    assert "built without CUDA" in caplog.text
    with pytest.raises(ConfigError, match="needs a build of torch for CUDA"):
        opened("float16")


def test_each_obstacle_is_named(machine, monkeypatch):
    with pytest.raises(ConfigError, match="2 or more GPUs, one per rank, but torch sees 1"):
        backends.open_backend(config(), "float16", gpu=1)

    def no_compiler():
        raise RuntimeError("Failed to find C compiler.")

    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=no_compiler))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    with pytest.raises(ConfigError, match="gcc and python3-dev"):
        opened("float16")
    machine.capability = (7, 5)
    with pytest.raises(ConfigError, match="A10 is too old"):
        opened("float16")
    monkeypatch.setattr(backends, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"needs Triton. Install the extra `surefoot\[cuda\]`"):
        backends.open_backend(config(), "float16")


def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(ConfigError, match="Pass --dtype float16"):
        opened("bfloat16")


def test_a_gpu_runs_every_pass_before_it_captures_any(machine):
    Gpu(0).capture([lambda name=name: machine.events.append(name) for name in "ab"])
    assert machine.events == ["a", "b", "begin", "a", "end", "begin", "b", "end"]


@pytest.mark.slow
@pytest.mark.parametrize(("share", "spare"), [(0.5, 12 - 9), (1.0, 22 - 9), (0.25, 0)])
def test_a_gpu_spares_its_share_less_the_weights_but_no_more_than_is_free(machine, share, spare):
    gpu = Gpu(0)
    machine.reserved = 9 * GIB
    memory = gpu.profile(lambda: setattr(machine, "peak", 10 * GIB), share)
    assert (memory.step, memory.total) == (GIB, 24 * GIB)
    assert max(spare - 1, 0) * GIB <= memory.free <= spare * GIB


@pytest.mark.slow
@pytest.mark.parametrize("model", [*tiny.FAMILIES, *tiny_heads.KINDS])
def test_the_pool_follows_a_profiled_step_with_every_tensor_on_the_device(model, monkeypatch):
    device, target, head = (
        MetaDevice(),
        tiny.shared(model if model in tiny.FAMILIES else "llama"),
        None,
    )
    if model in tiny_heads.KINDS:
        head = str(tiny_heads.shared(model, target))
    monkeypatch.setattr(start, "Interpreter", lambda: device)
    settings = {"device": "cuda", "enforce_eager": True, "gpu_memory_utilization": 0.5}
    settings["speculative_quantization"] = "none"  # Rounding needs numbers.

    worker = LocalWorker(EngineConfig(model=str(target), speculative_model=head, **settings))

    assert device.most_rows == 512 + 256
    if model == "llama":  # Two layers of two heads of 16, in float32.
        assert worker.info.pages == (3 << 20) // (2 * 2 * 2 * 16 * 32 * 4)
