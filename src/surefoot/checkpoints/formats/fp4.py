"""e2m1 weights, two to a byte with the low nibble first. Several formats store them this way."""

from dataclasses import replace

import torch
from torch import Tensor

from surefoot.backends.weights import FP4_GROUP_SIZES, Kind, Quantized
from surefoot.checkpoints.formats.module import Module, fields
from surefoot.checkpoints.region import tiles


def unpack_fp4(module: Module, part: str, global_part: str, divides: bool = False) -> Quantized:
    """NVFP4 if the scales are e4m3 numbers, and MXFP4 if they are exponents.

    NVFP4 also has one scale for the matrix, in `global_part`. That multiplies, unless `divides`.
    """
    outputs, inputs = module.outputs, module.inputs
    rows, (stored, columns) = module.region.rows, tiles(module.region.columns, 2)
    pairs = module.read(part, [outputs, -(-inputs // 2)], [torch.uint8], only=(rows, stored))
    values = fields(pairs, 4)[:, columns]
    if not module.holds("weight_scale", torch.float8_e4m3fn):
        return with_scales(module, "mxfp4", values, "weight_scale")

    factor = module.read(global_part, None).float()
    factor = factor.reciprocal() if divides else factor
    if factor.shape not in ((), (1,)) or not factor.isfinite():
        raise module.error(global_part, "must be one number that gives finite weights")
    weight = with_scales(module, "nvfp4", values, "weight_scale")
    return replace(weight, output_scales=factor.repeat(len(values)))


def with_scales(module: Module, kind: Kind, values: Tensor, part: str) -> Quantized:
    """From the region's `values`, and the name of their groups' scales."""
    groups = torch.arange(module.inputs) // FP4_GROUP_SIZES[kind]
    dtype, nan = (torch.float8_e8m0fnu, 0xFF) if kind == "mxfp4" else (torch.float8_e4m3fn, 0x7F)
    count, stored = int(groups[-1]) + 1, module.tensors.shape(module.stored_name(part))
    # ModelOpt's W4A8_NVFP4_FP8 has groups of 32, so each scale serves two of NVFP4's groups.
    repeats = 2 if kind == "nvfp4" and stored[-1:] == [-(-count // 2)] else 1
    shape = module.outputs, -(-count // repeats)
    scales = module.read(part, shape, [dtype, torch.uint8]).view(torch.uint8)
    if scales.max() >= nan:
        raise module.error(part, "has scales that are negative or not numbers")
    scales = scales.repeat_interleave(repeats, dim=1)[:, :count]
    return module.assemble(kind, values, scales.view(dtype), None, groups)
