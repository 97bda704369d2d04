"""Choosing the device, checking its kernels, and sizing its pool."""

import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
import triton

from surefoot import ConfigError, backends
from surefoot.backends.cuda import check, start
from surefoot.backends.cuda.backend import CudaBackend
from surefoot.backends.cuda.device import Device, Gpu, Interpreter
from surefoot.backends.ops import DeviceMemory
from surefoot.core.config import EngineConfig
from surefoot.workers.local import LocalWorker
from tests import tiny, tiny_heads
from tests.backends.cuda.support import opened, randn

GIB = 2**30


@pytest.fixture
def machine(monkeypatch):
    """Plays one GPU of 24 GiB, of which another process has 2."""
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
        "memory_reserved": lambda place: gpu.reserved,
        "max_memory_reserved": lambda place: gpu.peak,
        "mem_get_info": lambda place: (22 * GIB - gpu.reserved, 24 * GIB),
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
    monkeypatch.setattr(backends, "_DRIVER_FILES", [os.devnull])
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    backends._has_gpu.cache_clear()
    yield gpu
    backends._has_gpu.cache_clear()


def config(**settings):
    return EngineConfig(model="", **settings)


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


@pytest.mark.parametrize(("share", "spare"), [(0.5, 12 - 9), (1.0, 22 - 9), (0.25, 0)])
def test_a_gpu_spares_its_share_less_the_weights_but_no_more_than_is_free(machine, share, spare):
    gpu = Gpu(0)
    machine.reserved = 9 * GIB
    memory = gpu.profile(lambda: setattr(machine, "peak", 10 * GIB), share)
    assert (memory.step, memory.total) == (GIB, 24 * GIB)
    assert max(spare - 1, 0) * GIB <= memory.free <= spare * GIB


class Idle(Device):
    """Computes nothing, on the meta device. It sees any tensor that a model leaves on the host."""

    place, name, shared_bytes, multiprocessors = torch.device("meta"), "idle", 99 << 10, 1
    capability = 9, 0

    def __init__(self):
        self.most_rows = 0

    def launch(self, kernel, grid, *arguments, **constants):
        assert all(each.is_meta for each in arguments if isinstance(each, torch.Tensor)), kernel
        self.most_rows = max(self.most_rows, len(arguments[0]) * (kernel.__name__ == "norm"))

    def download(self, tensor):
        return torch.zeros(tensor.shape, dtype=torch.int32).numpy()

    def profile(self, step, utilization):
        step()
        return DeviceMemory("idle", step=1 << 20, total=8 << 20, free=int(utilization * (8 << 20)))

    def capture(self, passes):
        raise NotImplementedError


@pytest.mark.parametrize("model", [*tiny.FAMILIES, *tiny_heads.KINDS])
def test_the_pool_follows_a_profiled_step_with_every_tensor_on_the_device(model, monkeypatch):
    device, target, head = Idle(), tiny.shared(model if model in tiny.FAMILIES else "llama"), None
    if model in tiny_heads.KINDS:
        head = str(tiny_heads.shared(model, target))
    monkeypatch.setattr(start, "Interpreter", lambda: device)
    settings = {"device": "cuda", "enforce_eager": True, "gpu_memory_utilization": 0.5}
    settings["speculative_quantization"] = "none"  # Rounding needs numbers.

    worker = LocalWorker(EngineConfig(model=str(target), speculative_model=head, **settings))

    assert device.most_rows == 512 + 256
    if model == "llama":  # Two layers of two heads of 16, in float32.
        assert worker.info.pages == (3 << 20) // (2 * 2 * 2 * 16 * 32 * 4)


class Faulty(Interpreter):
    """Spoils what one kernel writes."""

    def __init__(self, kernel, output, spoil):
        super().__init__()
        self._fault = kernel, output, spoil

    def launch(self, kernel, grid, *arguments, **constants):
        super().launch(kernel, grid, *arguments, **constants)
        name, output, spoil = self._fault
        if kernel.__name__ == name:
            self.enqueue(spoil, arguments[kernel.arg_names.index(output)])


def last_bit_in_batches(out):
    out.view(torch.int32).add_(len(out) > 1)


@pytest.mark.parametrize(
    ("probe", "fault", "message"),
    [
        ("the float matmul", ("multiply", "packed", torch.Tensor.zero_), "gives a row other bits"),
        ("the mixture of experts", ("mix", "out", torch.Tensor.neg_), "differs from the reference"),
        ("the mixture of experts", ("mix", "out", last_bit_in_batches), "gives a row other bits"),
        ("the sampler", ("choose", "answers", lambda out: out[:1].add_(1)), "differs from the ref"),
    ],
)
def test_a_wrong_kernel_stops_the_start(probe, fault, message, monkeypatch):
    knobs = SimpleNamespace(runtime=SimpleNamespace(interpret=False))
    monkeypatch.setattr(start, "triton", SimpleNamespace(knobs=knobs))
    monkeypatch.setattr(start, "_gpu", lambda index: Faulty(*fault))
    monkeypatch.setattr(check, "PROBES", {probe: check.PROBES[probe]})
    with pytest.raises(ConfigError, match=f"self-check has failed .* {probe} {message}"):
        opened("float16")


def test_a_model_whose_bits_follow_the_batch_stops_the_start():
    def first_use(device):
        backend = CudaBackend("float16", device, wary=True)
        table = backend.matrix(randn(8, 16))
        run = backend.compile(lambda rows: backend.embed(table, rows), 20, eager=False)
        return run, backend.logits(randn(1, 16), [0], table)

    first_use(Interpreter())
    CudaBackend("float16", Interpreter(), wary=True).kv_cache(1, 1, 16)
    with pytest.raises(ConfigError, match="attention gives a row other bits"):
        device = Faulty("copy_slots", "cache", torch.Tensor.neg_)
        CudaBackend("float16", device, wary=True).kv_cache(1, 1, 16)
    with pytest.raises(ConfigError, match="a pass gives a row other bits"):
        first_use(Faulty("look_up", "out", last_bit_in_batches))
    with pytest.raises(ConfigError, match="the output layer gives a row other bits"):
        first_use(Faulty("multiply", "out", last_bit_in_batches))
