"""Weights that are stored a byte each, as int8 or fp8, with scales for rectangular blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.backends.weights import Quantized
from surefoot.checkpoints.formats.module import Module
from surefoot.checkpoints.tensors import FLOATS

_EXPONENTS = torch.float8_e8m0fnu, torch.uint8  # MXFP8's scales: 2 to the power of a byte less 127.


def unpack_bytes(
    module: Module, scale_part: str, block_sizes: Sequence[Sequence[int]], divides: bool = False
) -> Quantized:
    """One scale may serve the whole matrix, a row, or a block of `[outputs, inputs]`.

    The stored scales multiply the values, unless `divides`.
    """
    outputs, inputs = module.outputs, module.inputs
    types = torch.float8_e4m3fn, torch.int8
    weight = module.read("weight", [outputs, inputs], types, only=module.region)
    scales = module.read(scale_part, None, FLOATS + _EXPONENTS)
    if scales.dtype in _EXPONENTS:
        scales = scales.view(torch.float8_e8m0fnu).bfloat16()
    if divides:
        scales = scales.float().reciprocal()
    if scales.ndim == 4 and scales.shape[1] == scales.shape[3] == 1:  # ModelOpt's blocks.
        scales = scales[:, 0, :, 0]
    if scales.ndim > 2 or not scales.numel():
        raise module.error(scale_part, f"has shape {list(scales.shape)}, but must be a matrix")
    if scales.ndim < 2:
        scales = scales.reshape(-1, 1)
    heights, widths = [1, *(size[0] for size in block_sizes)], [size[1] for size in block_sizes]
    rows = module.groups(scale_part, outputs, scales.shape[0], heights)
    if module.has("weight_g_idx"):
        groups = module.stored_groups("weight_g_idx", scales.shape[1])
    else:
        groups = module.groups(scale_part, inputs, scales.shape[1], widths)

    zeros = None
    if module.has("weight_zero_point"):
        zeros = module.read("weight_zero_point", None, [weight.dtype])
        if zeros.numel() != scales.numel():
            raise module.error("weight_zero_point", f"does not have the shape of {scale_part}")
    if weight.dtype == torch.int8:
        zeros = None if zeros is None else _unsigned(zeros).reshape(scales.shape)[rows]
        return module.assemble("int8", _unsigned(weight), scales[rows], zeros, groups)
    if zeros is not None and zeros.float().any():
        raise module.error("weight_zero_point", "is not zero, as it must be for fp8")
    return module.assemble("fp8", weight.view(torch.uint8), scales[rows], None, groups)


def _unsigned(values: Tensor) -> Tensor:
    """Map -128..127 to 0..255."""
    return values.view(torch.uint8) ^ 128
