"""Opens the CPU backend on kernels that have just shown that they work on this machine."""

import functools

import torch
from torch import Tensor

from surefoot.backends.cpu import isa
from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.cpu.threads import default_threads
from surefoot.backends.ops import Attention, Rows
from surefoot.core.batch import Span
from surefoot.core.config import EngineConfig, Precision


def open_cpu_backend(config: EngineConfig, precision: Precision) -> CpuBackend:
    torch.set_num_threads(1)  # Torch's idle threads spin, on the cores that the kernels need.
    chosen = config.isa or isa.choose(functools.partial(agrees_with_portable, precision))
    return CpuBackend(precision, chosen, config.threads or default_threads())


@functools.cache
def agrees_with_portable(precision: Precision, candidate: str) -> bool:
    ours, portable = (_probe(CpuBackend(precision, name, 1)) for name in (candidate, "portable"))
    # Some sets round a matmul's inputs to bfloat16, and the portable one does not.
    return bool((ours - portable).norm() < 0.05 * portable.norm())


def _probe(backend: CpuBackend) -> Tensor:
    """A small layer that takes every kind of kernel, for many rows and for one."""
    generator = torch.Generator().manual_seed(0)
    width, tokens = 64, 40

    def weight(outputs: int) -> Tensor:
        return torch.randn(outputs, width, generator=generator, dtype=torch.float32) / 8

    table = backend.matrix(weight(tokens))
    qkv = backend.matrix(weight(2 * width))
    up = backend.matrix(backend.quantize(weight(2 * width), "int8"), activation="silu", gated=True)
    down = backend.matrix(backend.quantize(weight(width), "int4"))
    cache = backend.kv_cache(pages=2, kv_heads=1, head_dim=32)
    attention = Attention(heads=2, kv_heads=1, head_dim=32, scale=0.2)

    def forward(rows: Rows) -> Tensor:
        ones = torch.ones(width, dtype=torch.float32)
        x = backend.rms_norm(backend.embed(table, rows), ones, 1e-5)
        x = backend.attention(backend.linear(x, qkv), rows, cache, attention)
        return backend.linear(backend.linear(x, up), down)

    run = backend.compile(forward, tokens, eager=True)
    return torch.cat([run([Span([0, 1], 0, range(tokens))]), run([Span([0, 1], tokens, [0])])])
