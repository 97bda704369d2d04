"""Packs a weight into the layout that the matmul reads."""

import functools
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
from surefoot.backends.weights import FP4_GROUP_SIZES, Quantized, Weight


class Layout(NamedTuple):
    """What matrices must have in common to share a launch."""

    kind: str  # "float", "fp4" for both of its formats, or that of `Quantized`.
    outputs: int
    columns: int
    block: int  # Columns per step of the matmul's loop.
    groups: int  # Scales per output in one block. With two levels, super-scales.
    run: int  # Neighbouring columns that one thread hands to the tensor cores.
    activation: Activation | None
    gated: bool

    @property
    def width(self) -> int:
        return self.outputs // 2 if self.gated else self.outputs

    @property
    def blocks(self) -> int:
        return int(cdiv(self.columns, self.block))


class Sums(NamedTuple):
    """What decides where a matrix's sums are split. `Backend.matrix` describes the fields."""

    leaves: tuple[int, ...]
    whole_outputs: int


@dataclass(frozen=True)
class Matrix:
    layout: Layout
    packed: Tensor
    scales: Tensor | None  # Of each group, as `kernels.dequantize` describes them.
    output_scales: Tensor | None  # For fp4: float32 factors on the sums.
    bias: Tensor | None
    order: Tensor | None
    sums: Sums

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """In the order of the kernel's arguments."""
        return self.packed, self.scales, self.output_scales, self.bias


def pack(
    weight: Weight,
    bias: Tensor | None,
    activation: Activation | None,
    gated: bool,
    sums: Sums,
    dtype: torch.dtype,
    device: Device,
) -> Matrix:
    # The run must match Triton's layout of the operand, or the weights would be shuffled between
    # threads through shared memory.
    torch_device, run = device.torch_device, 2 if device.capability[0] == 9 else 4
    outputs, columns = weight.shape
    scales = output_scales = order = None
    if isinstance(weight, Quantized) and weight.super_scales is not None:
        block = 8 * WORDS.value
        supers = block // math.gcd(block, weight.super_size)
        layout = Layout(weight.kind, outputs, columns, block, supers, run, activation, gated)
        values = pad(weight.values.to(torch_device), (0, -columns % block))
        scales = _panels(_extras(weight, values, layout), layout).view(dtype)
        values = _words(values & 15, layout)
    elif isinstance(weight, Quantized):
        kind, block = "fp4" if weight.kind in FP4_GROUP_SIZES else weight.kind, 512 // weight.bits
        group = block if weight.scales.shape[1] == 1 else math.gcd(block, weight.group_size)
        group = FP4_GROUP_SIZES.get(weight.kind, group)
        layout = Layout(kind, outputs, columns, block, block // group, run, activation, gated)
        values = pad(weight.values.to(torch_device), (0, -columns % block))
        if kind == "fp4":
            values, scales, output_scales = _rescaled_fp4(weight, values)
            # The kernel learns its precision from the type of the scales.
            scales = _panels(scales, layout).view(dtype)
            output_scales = arranged(output_scales, layout).flatten()
        else:
            scales = _panels(_scales(weight, values, group, dtype), layout)
        values = _words(values, layout)
        if weight.order is not None:
            order = weight.order.to(torch_device, torch.int32, copy=True).contiguous()
    else:
        layout = Layout("float", outputs, columns, 128 // dtype.itemsize, 1, run, activation, gated)
        values = pad(weight.detach().to(torch_device).to(dtype), (0, -columns % layout.block))
    if bias is not None:
        bias = arranged(bias.detach().to(torch_device, torch.float32)[:, None], layout).flatten()
    return Matrix(layout, _panels(values, layout), scales, output_scales, bias, order, sums)


def unpack_floats(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias that `pack` was given."""
    layout = matrix.layout

    def in_order(rows: Tensor) -> Tensor:
        if not layout.gated:
            return rows[: layout.outputs]
        halves = torch.unflatten(rows, 0, (-1, 2, GATES.value)).transpose(0, 1).flatten(1, 2)
        return halves[:, : layout.width].flatten(0, 1)

    rows = matrix.packed.transpose(1, 2).flatten(2).flatten(0, 1)[:, : layout.columns]
    return in_order(rows), None if matrix.bias is None else in_order(matrix.bias)


def _words(values: Tensor, layout: Layout) -> Tensor:
    """Four threads hold an output's columns, in alternating runs. Each thread's share
    of a block is stored together, so that it takes one load and no exchange between threads.

    A word has even columns in its low half, and the odd ones that follow them in its high half.
    """
    outputs, pairs = len(values), layout.block // (2 * WORDS.value)  # In a word.
    shares = values.reshape(-1, layout.block // (4 * layout.run), 4, layout.run).transpose(1, 2)
    values = shares.reshape(-1, pairs, 2).transpose(1, 2).reshape(outputs, -1)
    if layout.kind not in ("int8", "fp8"):
        values = values[:, 0::2] | values[:, 1::2] << 4
    return values.view(torch.int32)


def _scales(weight: Quantized, values: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    """Offsets and scales, which also undo the bias that `kernels.dequantize` gives a value."""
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


def _extras(weight: Quantized, values: Tensor, layout: Layout) -> Tensor:
    """The bytes that `kernels.dequantize.dequantized_two_level` reads beside the nibbles."""
    outputs, device, parts = len(values), values.device, []
    if high_bits := weight.bits - 4:
        words = _words(values >> 4, layout).view(outputs, -1, 4 // high_bits)
        shifted = (word << i * high_bits for i, word in enumerate(words.unbind(-1)))
        parts.append(functools.reduce(torch.bitwise_or, shifted))
    padding = 0, -layout.columns % layout.block // weight.group_size
    parts += [pad(t.to(device), padding) for t in (weight.scales, weight.mins) if t is not None]
    starts = torch.arange(0, values.shape[1], layout.block // layout.groups, device=device)
    own = starts.clamp(max=layout.columns - 1) // weight.super_size
    parts += [
        t.to(device)[:, own] for t in (weight.super_scales, weight.super_mins) if t is not None
    ]
    lines = [part.contiguous().view(torch.uint8).view(outputs, layout.blocks, -1) for part in parts]
    joined = torch.cat(lines, dim=-1)
    return pad(joined, (0, -joined.shape[-1] % 4)).flatten(1)


def _rescaled_fp4(weight: Quantized, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values, a byte for each group, and a factor for each output.

    The factor takes the exponent of the output's largest scale. So in both formats, the groups'
    scales fit a float16's exponent. One that is under 2^-29 of the largest becomes zero.
    """
    scales = weight.scales.to(values.device).float()
    scales = pad(scales, (0, values.shape[1] // weight.group_size - scales.shape[1]))
    largest = scales.amax(1, keepdim=True).clamp(min=2.0**-100)
    power = (largest.view(torch.int32) & 0x7F800000).view(torch.float32)
    halves = (scales / power * 2**15).half()
    kept = (halves >= torch.finfo(torch.float16).smallest_normal)[..., None]
    values = (values.unflatten(1, (-1, weight.group_size)) * kept).flatten(1)
    factors = power / 2  # The kernel reads each value as 2^-14 of itself.
    if weight.output_scales is not None:
        factors = factors * weight.output_scales.to(values.device)[:, None]
    return values, (halves.view(torch.int16) >> 7).to(torch.uint8), factors


def arranged(rows: Tensor, layout: Layout) -> Tensor:
    """Pad to whole panels, which need no masks, and interleave the gate and up outputs."""
    if layout.gated:
        halves = pad(rows.unflatten(0, (2, -1)), (0, 0, 0, -layout.width % GATES.value))
        rows = halves.unflatten(1, (-1, GATES.value)).transpose(0, 1).flatten(0, 2)
    return pad(rows, (0, 0, 0, -len(rows) % PANEL.value))


def _panels(rows: Tensor, layout: Layout) -> Tensor:
    """Order the values by panel and block, so that a program reads contiguous memory."""
    rows = arranged(rows, layout)
    blocks = rows.reshape(-1, PANEL.value, layout.blocks, rows.shape[1] // layout.blocks)
    return blocks.transpose(1, 2).contiguous()
