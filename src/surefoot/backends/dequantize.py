"""The floats that a quantized matrix stands for."""

import torch
from torch import Tensor

from surefoot.backends.weights import FP4_GROUP_SIZES, IQ4_LEVELS, Quantized, Weight

_E2M1 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]


def dequantize(weight: Quantized) -> Tensor:
    """The float32 value of each column. `weight.order` is left to the caller."""
    group = torch.arange(weight.shape[1]) // weight.group_size
    if weight.super_scales is not None:
        return _two_level(weight, group)
    if weight.kind == "fp8":
        steps = weight.values.view(torch.float8_e4m3fn).float()
    elif weight.kind in FP4_GROUP_SIZES:
        steps = torch.tensor(_E2M1, dtype=torch.float32)[weight.values.int()]
    elif weight.zeros is None:
        steps = weight.values.float() - (8 if weight.kind == "int4" else 128)
    else:
        steps = weight.values.float() - weight.zeros[:, group]
    values = steps * weight.scales.float()[:, group]
    return values if weight.output_scales is None else values * weight.output_scales[:, None]


def _two_level(weight: Quantized, group: Tensor) -> Tensor:
    def product(factors: Tensor | None, supers: Tensor | None) -> Tensor | int:
        if factors is None or supers is None:
            return 0
        own = torch.arange(factors.shape[1]) * weight.group_size // weight.super_size
        return (factors * supers.float()[:, own])[:, group]

    if weight.kind == "iq4":
        steps = torch.tensor(IQ4_LEVELS, dtype=torch.float32)[weight.values.int()]
    else:
        steps = weight.values.float() - (32 if weight.kind == "q6_k" else 0)
    scales = product(weight.scales, weight.super_scales)
    return steps * scales - product(weight.mins, weight.super_mins)


def dense(weight: Weight, inputs: int) -> Tensor:
    """A float matrix `[outputs, inputs]` that computes what `weight` does."""
    if isinstance(weight, Tensor):
        return weight
    if weight.order is None:
        return dequantize(weight)
    return torch.zeros(weight.shape[0], inputs).index_add_(1, weight.order, dequantize(weight))
