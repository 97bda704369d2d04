"""Random fp4 matrices, for the tests of each backend."""

import torch

from surefoot.backends.weights import FP4_GROUP_SIZES, Quantized


def random_fp4(kind, outputs, inputs, seed=None):
    random = None if seed is None else torch.Generator().manual_seed(seed)
    size, typical = FP4_GROUP_SIZES[kind], inputs**-0.5 / 3
    values = torch.randint(16, (outputs, inputs), generator=random, dtype=torch.uint8)
    scales = 2 * torch.rand(outputs, -(-inputs // size), generator=random)
    if kind == "mxfp4":
        return Quantized(kind, values, (scales * typical).to(torch.float8_e8m0fnu), size)
    factors = (torch.rand(outputs, generator=random) + 0.5) * typical / 100
    scales = (scales * 100).to(torch.float8_e4m3fn)
    return Quantized(kind, values, scales, size, output_scales=factors)
