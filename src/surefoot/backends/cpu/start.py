"""Opens the CPU backend on kernels that have just shown that they work on this machine."""

import functools

import torch
from torch import Tensor

from surefoot.backends.cpu import isa
from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.cpu.threads import default_threads
from surefoot.backends.ops import Attention, Convolution, LinearAttention, Matrix, Rows
from surefoot.backends.samples import random_two_level
from surefoot.backends.weights import FP4_GROUP_SIZES, TWO_LEVEL_GROUP_SIZES, Kind, Quantized
from surefoot.core.batch import Span
from surefoot.core.config import EngineConfig, KVFormat, Precision


def open_cpu_backend(config: EngineConfig, precision: Precision) -> CpuBackend:
    torch.set_num_threads(1)  # Torch's idle threads spin, on the cores that the kernels need.
    kv_format = config.kv_cache_dtype
    check = functools.partial(agrees_with_portable, precision, kv_format=kv_format)
    chosen = config.isa or isa.choose(check)
    return CpuBackend(precision, chosen, config.threads or default_threads(), kv_format)


@functools.cache
def agrees_with_portable(
    precision: Precision, candidate: str, kv_format: KVFormat | None = None
) -> bool:
    backends = (CpuBackend(precision, name, 1, kv_format) for name in (candidate, "portable"))
    pairs = zip(*map(_probe, backends), strict=True)
    # Some sets round a matmul's inputs to bfloat16, and the portable one does not.
    return all((ours - portable).norm() < 0.05 * portable.norm() for ours, portable in pairs)


def _probe(backend: CpuBackend) -> list[Tensor]:
    """The results of each kind of kernel, for many rows and for one. They stay apart, since in a
    sum one kernel's error could hide among the others' results."""
    generator = torch.Generator().manual_seed(0)
    width, tokens = 64, 40

    def weight(outputs: int) -> Tensor:
        return torch.randn(outputs, width, generator=generator, dtype=torch.float32) / 8

    def fp4(kind: Kind, scale_type: torch.dtype) -> Matrix:
        size = FP4_GROUP_SIZES[kind]
        values = torch.randint(16, (width, width), generator=generator, dtype=torch.uint8)
        scales = weight(width)[:, ::size].abs().to(scale_type)
        return backend.matrix(Quantized(kind, values, scales, size))

    table = backend.matrix(weight(tokens))
    qkv, delta_inputs = backend.matrix(weight(3 * width)), backend.matrix(weight(2 * width))
    up = backend.matrix(backend.quantize(weight(2 * width), "int8"), activation="silu", gated=True)
    down = backend.matrix(backend.quantize(weight(width), "int4"))
    mxfp4, nvfp4 = fp4("mxfp4", torch.float8_e8m0fnu), fp4("nvfp4", torch.float8_e4m3fn)
    two_level = [backend.matrix(random_two_level(k, width, width)) for k in TWO_LEVEL_GROUP_SIZES]
    cache = backend.kv_cache(pages=2, kv_heads=1, head_dim=width)
    attention = Attention(heads=1, kv_heads=1, head_dim=width, scale=0.1)
    decays = torch.tensor([-0.1], dtype=torch.float32)
    convolution = backend.recurrent_cache(Convolution(weight(4) * 4), states=1, scratch=0)
    delta = LinearAttention("delta", 1, 1, width // 2, width, a=decays, dt_bias=decays)
    state, gates = backend.recurrent_cache(delta, states=1, scratch=0), backend.matrix(weight(2))

    def forward(rows: Rows) -> Tensor:
        ones = torch.ones(width, dtype=torch.float32)
        x = backend.rms_norm(backend.embed(table, rows), ones, 1e-5)
        attended = backend.attention(backend.linear(x, qkv), rows, cache, attention)
        mixed = backend.linear(backend.convolve(x, rows, convolution), delta_inputs)
        recalled = backend.linear_attention(mixed, backend.linear(x, gates), rows, state)
        by_integers = backend.linear(backend.linear(x, up), down)
        by_fp4 = backend.linear(x, mxfp4, backend.linear(x, nvfp4))
        by_two_levels = [backend.linear(x, matrix) for matrix in two_level]
        return backend.concat([attended, recalled, by_integers, by_fp4, *by_two_levels])

    run = backend.compile(forward, tokens, eager=True)
    prompt = run([Span([0, 1], 0, range(tokens), saves=[(tokens, 0)])])
    decode = run([Span([0, 1], tokens, [0], state=0)])
    return [*prompt.split(width, dim=1), *decode.split(width, dim=1)]
