"""Compiles the kernels for GPUs that are not here: `compile_ahead.py some|all [ARCHITECTURE...]`.

Real models are loaded onto torch's meta device and run. Each launch goes through Triton's own
specialization and compiler, down to machine code. One line of JSON describes each result.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from surefoot.backends.cuda.backend import CudaBackend
from surefoot.backends.cuda.device import Device
from surefoot.backends.ops import Attention, Convolution, Experts, LinearAttention, Routing
from surefoot.backends.weights import TWO_LEVEL_GROUP_SIZES, LowRank, Quantized
from surefoot.checkpoints import open_checkpoint
from surefoot.checkpoints.region import Region
from surefoot.checkpoints.weights import RandomWeights
from surefoot.core.batch import Replay, Span
from surefoot.core.draws import Draw, Report, Sampling
from surefoot.models import load_model
from surefoot.models.caches import Caches

# The most that a block may ask for, from the CUDA programming guide's table of limits.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}
# 80 and 89 run the same instructions as 86, which has the least shared memory.
ARCHITECTURES = {"some": (90,), "all": tuple(SHARED_BYTES)}
LAYER = {
    "num_hidden_layers": 1,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
}
MODELS = [LAYER | {"model_type": "llama"}, LAYER | {"model_type": "mixtral"}]
KV = [("fp8", 64, 512), (None, 64, 512), ("fp8", 128), ("int8", 128)]  # Latent, and 8-bit.
RECURRENT = [("delta", 48, 16, 128, 128), ("mamba2", 64, 8, 128, 64)]  # Qwen3.8-27B, Nemotron 3.


class AbsentGpu(Device):
    """It is also Triton's driver."""

    torch_device = torch.device("meta")
    name = "absent"
    multiprocessors = 132

    def __init__(self, architecture):
        self.architecture, self.shared_bytes = architecture, SHARED_BYTES[architecture]
        self.capability = divmod(architecture, 10)
        self._seen = set()

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def launch(self, kernel, grid, *arguments, **constants):
        assert all(a.is_meta for a in arguments if isinstance(a, torch.Tensor)), "on the host"
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:]), grid
        compiled = kernel.warmup(*arguments, grid=grid, enable_fp_fusion=False, **constants)
        if compiled.hash not in self._seen:
            self._seen.add(compiled.hash)
            facts = {"architecture": self.architecture, "kernel": compiled.name, **constants}
            code = compiled.asm["ptx"]
            facts["instructions"] = [name for name in ("wgmma.mma", "mma.sync") if name in code]
            facts["widths"] = sorted(set(re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"])))
            early = code.partition("griddepcontrol.wait")[0]
            facts["early"] = sorted(set(re.findall(r"(ld|st|atom|shared)\.global", early)))
            facts["precision"] = str(arguments[0].dtype)
            if compiled.name == "paged_attention":
                facts["stored"] = str(arguments[1].dtype)
            facts["shared"], facts["bytes"] = compiled.metadata.shared, len(compiled.asm["cubin"])
            code = machine_code(compiled.asm["cubin"])
            marks = {"FFMA"} if compiled.name == "scan_states" else {"HMMA", "HGMMA"}
            facts["loop"] = Counter(inner_loop(code, marks))
            facts["spills"] = sum(name in ("STL", "LDL") for name, _ in code)
            print(json.dumps(facts), flush=True)

    def download(self, tensor):
        return lambda: np.zeros(tensor.shape, np.int32)

    def capture(self, passes):
        return []


def machine_code(cubin):
    """Each instruction's name, and the rest of it."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(\w+)(.*);", listing)


def inner_loop(code, marks):
    """The names of the instructions in the shortest loop that has one of those in `marks`."""
    loops = [
        [name for name, _ in code[int(target[1], 16) // 16 : end + 1]]  # Each takes 16 bytes.
        for end, (name, rest) in enumerate(code)
        if name == "BRA" and (target := re.search(r"0x(\w+)", rest))
    ]
    return min((loop for loop in loops if marks & set(loop)), key=len, default=[])


def run_model(backend, config, row_counts):
    def tensor(self, name, *shape):
        return absent(*shape)

    def matrix(self, module, outputs, inputs, transposed=False, region=None):
        return (region or Region.whole(outputs, inputs)).of(absent(outputs, inputs))

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        with patch.multiple(RandomWeights, tensor=tensor, matrix=matrix):
            model = load_model(open_checkpoint(folder), backend, max_model_len=4096, dummy=True)
    caches = Caches(backend, model.keeps, 10**5)
    run = model.compile(caches.layers, max(row_counts), eager=True)
    for count in row_counts:
        states = run([Span(range(99), 0, [0] * count)], absent(1, dtype=torch.int32))
        logits = backend.logits(states, range(count), model.head, cap=30.0)
    backend.draw(logits, [Draw(0, 0, Sampling(temperature=1, top_k=5), 128256, report=Report())])
    backend.copy_slots(caches.paged, [0], [1])


def run_format(backend, kind, group, row_counts):
    stored = Quantized(
        kind, absent(4096, 11008, dtype=torch.uint8), absent(4096, 11008 // group), group
    )
    if kind in TWO_LEVEL_GROUP_SIZES:
        octets, supers = stored.scales.to(torch.int8), absent(4096, 43, dtype=torch.float16)
        stored = replace(stored, scales=octets, super_size=256, super_scales=supers)
        if kind in ("q4_k", "q5_k"):
            stored = replace(stored, mins=octets, super_mins=supers)
    matrix = backend.matrix(stored)
    for count in row_counts:
        backend.linear(absent(count, 11008), matrix, absent(count, 4096))
    backend.compile(lambda rows: backend.embed(matrix, rows), 1, eager=True)([Span([0], 0, [0])])


def run_fp4_experts(backend, row_counts):
    """As gpt-oss has them."""

    def matrices(outputs, **options):
        stored = Quantized(
            "mxfp4", absent(outputs, 2880, dtype=torch.uint8), absent(outputs, 90), 32
        )
        return [backend.matrix(stored, absent(outputs), **options)] * 32

    experts = Experts(matrices(5760, activation="clamped_swiglu", gated=True), matrices(2880))
    for count in row_counts:
        backend.experts(absent(count, 2880), absent(count, 8), experts)


def run_adapters(backend, row_counts, by_head):
    matrices = [backend.matrix(absent(4096, 4096))] * 2
    backend.allow_adapters(matrices, max(row_counts))
    adapter = backend.adapter([(matrices[0], LowRank(absent(16, 4096), absent(4096, 16)))])
    for count in row_counts:
        backend.select_adapters([(adapter, count)])
        backend.linear(absent(count, 4096), matrices[0])
        if by_head:
            backend.linear_per_head(absent(count, 2 * 4096), matrices)
            backend.experts(absent(count, 4096), absent(count, 4), Experts(matrices, matrices))
    backend.select_adapters(())


def run_head(backend, head_dim, latent_dim=0, **options):
    layer = Attention(8, 4, head_dim, 1.0, sinks=absent(8), latent_dim=latent_dim, **options)
    cache, qkv = backend.kv_cache(9, 4, head_dim, latent_dim), absent(1, 16 * head_dim)
    run = backend.compile(lambda rows: backend.attention(qkv, rows, cache, layer), 1, eager=True)
    run([Span([0], 0, [0])])


def run_recurrent(backend, rule, heads, key_heads, key_dim, value_dim):
    """Two layers, in passes of several sizes and in a replay."""
    width, vector = 2 * key_heads * key_dim + heads * value_dim, absent(heads)
    d, bias = (vector, absent(width)) if rule == "mamba2" else (None, None)
    layer = LinearAttention(rule, heads, key_heads, key_dim, value_dim, vector, vector, d)
    layers = [Convolution(absent(4, width), bias, "silu"), layer] * 2
    caches = [backend.recurrent_cache(each, 1000, 256) for each in layers]

    def forward(rows):
        qkv = backend.convolve(absent(rows.padded, width), rows, caches[0])
        x = backend.linear_attention(qkv, absent(rows.padded, 2 * heads), rows, caches[1])
        return backend.multiply(backend.rms_norm(x, absent(x.shape[1]), 1e-6, heads), x)

    for count in (1, 16, 512):
        backend.compile(forward, count, eager=True)([Span(range(99), 0, [0] * count)])
    backend.replay(caches, [Replay(0, [1])])


def absent(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def main(extent, *architectures):
    """Some is what CI has time for: each kernel and format, with the tiles at both extremes."""
    for architecture in architectures or ARCHITECTURES[extent]:
        device = AbsentGpu(int(architecture))
        triton.runtime.driver.set_active(device)
        for precision in ["bfloat16"] if extent == "some" else ["bfloat16", "float16", "float32"]:
            backend = CudaBackend(precision, device)
            counts = [1, 512] if extent == "some" else [1, 32, 64, 128, 512]
            for config in MODELS:
                run_model(backend, config, counts)
            for kind, group in [("int4", 32), ("int8", 32), ("fp8", 128), ("nvfp4", 16)]:
                run_format(backend, kind, group, counts)
            for kind, group in [("int4", 128), ("mxfp4", 32)] if extent == "all" else ():
                run_format(backend, kind, group, counts)
            for kind, group in TWO_LEVEL_GROUP_SIZES.items():
                if extent == "all" or kind == "q5_k":  # It has both mins and higher bits.
                    run_format(backend, kind, group, counts if extent == "all" else [1])
            if extent == "all":
                run_fp4_experts(backend, counts)
            run_adapters(backend, counts if extent == "all" else [1], by_head=extent == "all")
            for shape in RECURRENT:
                run_recurrent(backend, *shape)
            backend.route(absent(1, 256), Routing(8, True, "sigmoid", absent(256), 8, 4, 2.5))
            backend.add(absent(1, 4096), absent(1, 4096))
            backend.convolve_blocks(absent(8, 4096), absent(2, 4096), absent(8, 512), 8)
            for head_dim in (64, 96, 256, 512) if extent == "all" else ():
                run_head(backend, head_dim)
            if extent == "all":
                run_head(backend, 32, bidirectional=True, position_bias=absent(8, 1025))
            backend.linear_per_head(absent(1, 2 * 128), [backend.matrix(absent(512, 128))] * 2)
            for kv_format, *sizes in KV if extent == "all" else KV[:1]:
                run_head(CudaBackend(precision, device, kv_format=kv_format), *sizes)


if __name__ == "__main__":
    main(*sys.argv[1:])
