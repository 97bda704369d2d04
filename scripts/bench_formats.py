"""Times the CPU's matmul in each quantized format, as a multiple of int4's time.

The matrix has the shape of a gpt-oss expert's gate and up projections.
"""

import statistics
import time

import torch

from surefoot.backends import open_backend
from surefoot.backends.weights import Quantized
from surefoot.core.config import EngineConfig

OUTPUTS, INPUTS = 5760, 2880
# Each kind's group size, and the type of its scales.
FORMATS = {
    "int4": (32, torch.float16),
    "mxfp4": (32, torch.float8_e8m0fnu),
    "nvfp4": (16, torch.float8_e4m3fn),
    "int8": (32, torch.float16),
    "fp8": (128, torch.float32),
}
# A few rows take turns over enough copies that the weights come from memory, not from a cache.
COPIES = {1: 16, 16: 16, 512: 1}
ROUNDS = 15


def weight(kind, group_size, scale_type):
    values = torch.randint(127 if kind.endswith("8") else 16, (OUTPUTS, INPUTS), dtype=torch.uint8)
    scales = torch.rand(OUTPUTS, -(-INPUTS // group_size)) + 0.5
    return Quantized(kind, values, scales.to(scale_type), group_size)


def main():
    backend = open_backend(EngineConfig(model="", device="cpu"), "bfloat16")
    print(f"{backend.isa}, {backend.threads} threads")
    matrices = {}
    for kind, layout in FORMATS.items():
        stored = weight(kind, *layout)
        matrices[kind] = [
            backend.matrix(stored, activation="silu", gated=True)
            for _ in range(max(COPIES.values()))
        ]
    for rows, copies in COPIES.items():
        x, seconds = torch.randn(rows, INPUTS), {kind: [] for kind in FORMATS}
        for _ in range(ROUNDS):
            for kind in FORMATS:
                start = time.perf_counter()
                for matrix in matrices[kind][:copies]:
                    backend.linear(x, matrix)
                seconds[kind].append((time.perf_counter() - start) / copies)
        int4 = seconds.pop("int4")
        ratios = (
            f"{kind} {statistics.median(a / b for a, b in zip(own, int4, strict=True)):.2f}"
            for kind, own in seconds.items()
        )
        print(f"{rows} rows: int4 {1e3 * statistics.median(int4):.2f} ms;", ", ".join(ratios))


if __name__ == "__main__":
    main()
