"""Rounds float weights at load, by the same search as the CPU's `csrc/matmul/quantize.cpp`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.backends.weights import Quantized
from surefoot.core.config import Quantization

_GROUP = 32
_WEIGHTS_PER_SLICE = 1 << 24  # Bounds the temporary tensors.
# The candidates: a group's largest weight maps to the lowest level, minus this.
_OVERSHOOTS = {"int4": (0, -1, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1), "int8": range(0, -6, -1)}


def quantize(weight: Tensor, kind: Quantization, torch_device: torch.device) -> Quantized:
    """The work is done on the device. The result is on the host, like a checkpoint's weights."""
    inputs, middle = weight.shape[1], 8 if kind == "int4" else 128
    values, scales = [], []
    for part in weight.detach().split(max(1, _WEIGHTS_PER_SLICE // inputs)):
        groups = pad(part.to(torch_device).float(), (0, -inputs % _GROUP)).reshape(
            len(part), -1, _GROUP
        )
        scale = _best_scales(groups, kind, middle).half()
        levels = _levels(groups / scale, middle) + middle
        values.append(levels.to(torch.uint8).flatten(1)[:, :inputs].cpu())
        scales.append(scale[..., 0].cpu())
    return Quantized(kind, torch.cat(values), torch.cat(scales), _GROUP)


def _levels(steps: Tensor, middle: int) -> Tensor:
    return steps.nan_to_num(0, 0, 0).round().clamp(-middle, middle - 1)


def _best_scales(groups: Tensor, kind: Quantization, middle: int) -> Tensor:
    """Fit a scale to each of several roundings by least squares, and keep the closest fit."""

    def total(values: Tensor) -> Tensor:
        return values.sum(-1, keepdim=True)

    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    energy = total(groups.square())
    # With few levels the plain best fit clips large weights, which a model tolerates badly.
    importance = groups.square() * ((kind == "int4") / energy.clamp(min=1e-30)) + 1 / _GROUP
    best_scale = best_fit = torch.zeros_like(energy)
    for overshoot in _OVERSHOOTS[kind]:
        levels = _levels(groups * ((-middle - overshoot) / extreme), middle)
        cross = total(levels * importance * groups)
        scale = cross / total(levels * importance * levels).clamp(min=1e-30)
        best_scale = torch.where(scale * cross > best_fit, scale, best_scale)
        best_fit = torch.maximum(scale * cross, best_fit)
    return best_scale + 0 * energy  # A weight that is not finite must not become a zero.
