"""Packs a weight into the layout that the matmul reads."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv

from surefoot.backends.cuda.device import Device
from surefoot.backends.cuda.kernels.matmul import GATES, PANEL, WORDS
from surefoot.backends.ops import Activation
from surefoot.backends.weights import Quantized, Weight


class Form(NamedTuple):
    """What matrices must have in common to share a launch."""

    kind: str  # "float", or that of `Quantized`.
    outputs: int
    columns: int
    block: int  # Columns per step of the matmul's loop,
    groups: int  # and how many scales an output has in one.
    run: int  # Neighbouring columns that one thread hands to the tensor cores.
    activation: Activation | None
    gated: bool

    @property
    def width(self) -> int:
        return self.outputs // 2 if self.gated else self.outputs

    @property
    def blocks(self) -> int:
        return int(cdiv(self.columns, self.block))


@dataclass(frozen=True)
class Matrix:
    form: Form
    packed: Tensor
    scales: Tensor | None  # For each group, an offset and a scale: see `kernels.dequantize`.
    bias: Tensor | None
    order: Tensor | None


def pack(
    weight: Weight,
    bias: Tensor | None,
    activation: Activation | None,
    gated: bool,
    dtype: torch.dtype,
    device: Device,
) -> Matrix:
    # As Triton deals quantized weights to threads. With another run, it would shuffle them through
    # shared memory.
    place, run = device.place, 2 if device.capability[0] == 9 else 4
    outputs, columns = weight.shape
    scales = order = None
    if isinstance(weight, Quantized):
        block = 128 if weight.kind == "int4" else 64
        group = block if weight.scales.shape[1] == 1 else math.gcd(block, weight.group_size)
        form = Form(weight.kind, outputs, columns, block, block // group, run, activation, gated)
        values = pad(weight.values.to(place), (0, -columns % block))
        scales = _panels(_scales(weight, values, group, dtype), form)
        values = _words(values, form)
        if weight.order is not None:
            order = weight.order.to(place, torch.int32, copy=True).contiguous()
    else:
        form = Form("float", outputs, columns, 128 // dtype.itemsize, 1, run, activation, gated)
        values = pad(weight.detach().to(place).to(dtype), (0, -columns % form.block))
    if bias is not None:
        bias = _arranged(bias.detach().to(place, torch.float32)[:, None], form).flatten()
    return Matrix(form, _panels(values, form), scales, bias, order)


def _words(values: Tensor, form: Form) -> Tensor:
    """Tensor cores deal an output's columns to four threads, a run at a time. Each thread's share
    of a block is stored together, so that it takes one load and no exchange between threads.

    A word has even columns in its low half, and the odd ones that follow them in its high half.
    """
    outputs, pairs = len(values), form.block // (2 * WORDS.value)  # In a word.
    shares = values.reshape(-1, form.block // (4 * form.run), 4, form.run).transpose(1, 2)
    values = shares.reshape(-1, pairs, 2).transpose(1, 2).reshape(outputs, -1)
    if form.kind == "int4":
        values = values[:, 0::2] | values[:, 1::2] << 4
    return values.view(torch.int32)


def _scales(weight: Quantized, values: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    """They undo what `kernels.dequantize` does to make a float of a value's bits."""
    starts = torch.arange(0, values.shape[1], group, device=values.device)
    own = (starts // weight.group_size).clamp(max=weight.scales.shape[1] - 1)
    scales = weight.scales.to(values.device).float()[:, own]
    bfloat = dtype == torch.bfloat16
    if weight.kind == "fp8":
        scales *= 2.0 ** (120 if bfloat else 8)  # The difference between the exponents' biases.
        # The kernel would read a NaN as a number.
        scales.masked_fill_((values & 127 == 127).any(1, keepdim=True), math.nan)
        offsets = torch.zeros_like(scales)
    else:
        middle = 8 if weight.kind == "int4" else 128
        added = {"int4": 128, "int8": -128}[weight.kind] if bfloat else 1024
        zeros = torch.full_like(scales, middle)
        if weight.zeros is not None:
            zeros = weight.zeros.to(values.device).float()[:, own]
        offsets = -(zeros + added)
    return torch.stack([offsets, scales], dim=-1).flatten(1).to(dtype)


def _arranged(rows: Tensor, form: Form) -> Tensor:
    """Whole panels, which are loaded without masks. Each run of gates precedes its partners."""
    if form.gated:
        halves = pad(rows.unflatten(0, (2, -1)), (0, 0, 0, -form.width % GATES.value))
        rows = halves.unflatten(1, (-1, GATES.value)).transpose(0, 1).flatten(0, 2)
    return pad(rows, (0, 0, 0, -len(rows) % PANEL.value))


def _panels(rows: Tensor, form: Form) -> Tensor:
    """A program then reads one stretch of memory from start to end."""
    rows = _arranged(rows, form)
    blocks = rows.reshape(-1, PANEL.value, form.blocks, rows.shape[1] // form.blocks)
    return blocks.transpose(1, 2).contiguous()
