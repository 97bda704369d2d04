"""The floats that a quantized matrix stands for."""

import torch
from torch import Tensor

from surefoot.backends.weights import Quantized


def dequantize(weight: Quantized) -> Tensor:
    """The float32 value of each column. `weight.order` is left to the caller."""
    group = torch.arange(weight.shape[1]) // weight.group_size
    if weight.kind == "fp8":
        steps = weight.values.view(torch.float8_e4m3fn).float()
    elif weight.zeros is None:
        steps = weight.values.float() - (8 if weight.kind == "int4" else 128)
    else:
        steps = weight.values.float() - weight.zeros[:, group]
    return steps * weight.scales.float()[:, group]
