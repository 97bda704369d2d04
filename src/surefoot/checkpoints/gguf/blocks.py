"""Unpacks GGUF's quantized types into `Quantized`, rounding nothing.

Each function takes `[rows, blocks, bytes]`. A block holds 32, 64 or 256 neighbouring columns.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.backends.weights import Kind, Quantized
from surefoot.checkpoints.formats.module import assemble
from surefoot.checkpoints.region import Selection, compact

_UNIT = 32  # The columns that a kernel takes at a time.


def _fields(octets: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes holds several runs of fields, the first of them in its lowest bits."""
    runs = octets.unflatten(-1, (-1, 1, run))
    parts = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.cat(parts, dim=-2).flatten(1)


def _as(octets: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    return octets.flatten().clone().view(dtype).view(len(octets), -1)


def _signed(scales: Tensor) -> Tensor:
    """Six bits, of which 32 stands for zero."""
    return scales.to(torch.int8) - 32


def _two_level(
    kind: Kind,
    values: Tensor,
    scales: Tensor,
    super_scales: Tensor,
    mins: Tensor | None = None,
    super_mins: Tensor | None = None,
) -> Quantized:
    columns = values.shape[1]
    return Quantized(
        *(kind, values, scales, columns // scales.shape[1]),
        super_size=columns // super_scales.shape[1],
        super_scales=super_scales,
        mins=mins,
        super_mins=super_mins,
    )


def _one_level(
    kind: Kind, values: Tensor, scales: Tensor, zero: int = 0, mins: Tensor | None = None
) -> Quantized:
    """A type with a float16 scale for each 32 columns, in a kind that has two levels."""
    ones = torch.ones_like(scales, dtype=torch.int8)
    if kind == "iq4":
        return _two_level(kind, values, ones, scales)
    # A float16 `min` of these types is added, and that of the K types is subtracted.
    subtracted = (ones * zero, scales) if mins is None else (-ones, mins)
    return _two_level(kind, values, ones, scales, *subtracted)


def _five_bits(octets: Tensor) -> Tensor:
    high, low = octets.split([4, 16], -1)
    return _fields(low, 4, 16) | _fields(high, 1, 1) << 4


def _q4_0(blocks: Tensor) -> Quantized:
    return Quantized("int4", _fields(blocks[..., 2:], 4, 16), _as(blocks[..., :2]), 32)


def _q8_0(blocks: Tensor) -> Quantized:
    return Quantized("int8", (blocks[..., 2:] ^ 128).flatten(1), _as(blocks[..., :2]), 32)


def _q4_1(blocks: Tensor) -> Quantized:
    scales, mins, values = blocks.split([2, 2, 16], -1)
    return _one_level("q4_k", _fields(values, 4, 16), _as(scales), mins=_as(mins))


def _q5_0(blocks: Tensor) -> Quantized:
    return _one_level("q5_k", _five_bits(blocks[..., 2:]), _as(blocks[..., :2]), zero=16)


def _q5_1(blocks: Tensor) -> Quantized:
    scales, mins, values = blocks.split([2, 2, 20], -1)
    return _one_level("q5_k", _five_bits(values), _as(scales), mins=_as(mins))


def _with_mins(kind: Kind, values: Tensor, start: Tensor) -> Quantized:
    """Twelve bytes hold eight scales and eight mins, of six bits each."""
    super_scales, super_mins, first_scales, first_mins, rest = start.split([2, 2, 4, 4, 4], -1)
    scales, mins = (
        torch.cat([first & 63, low | first >> 6 << 4], dim=-1).flatten(1).to(torch.int8)
        for first, low in ((first_scales, rest & 15), (first_mins, rest >> 4))
    )
    return _two_level(kind, values, scales, _as(super_scales), mins, _as(super_mins))


def _q4_k(blocks: Tensor) -> Quantized:
    return _with_mins("q4_k", _fields(blocks[..., 16:], 4, 32), blocks[..., :16])


def _q5_k(blocks: Tensor) -> Quantized:
    start, high, low = blocks.split([16, 32, 128], -1)
    return _with_mins("q5_k", _fields(low, 4, 32) | _fields(high, 1, 32) << 4, start)


def _q6_k(blocks: Tensor) -> Quantized:
    low, high, scales, super_scales = blocks.split([128, 64, 16, 2], -1)
    values = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return _two_level("q6_k", values, _as(scales, torch.int8), _as(super_scales))


def _q3_k(blocks: Tensor) -> Quantized:
    high, low, low_scales, high_scales, super_scales = blocks.split([32, 64, 8, 4, 2], -1)
    values = _fields(low, 2, 32) | _fields(high, 1, 32) << 2  # 4 stands for zero.
    scales = _signed(_fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4)
    return _two_level("q6_k", values + 28, scales, _as(super_scales))


def _iq4_nl(blocks: Tensor) -> Quantized:
    return _one_level("iq4", _fields(blocks[..., 2:], 4, 16), _as(blocks[..., :2]))


def _iq4_xs(blocks: Tensor) -> Quantized:
    super_scales, high, low, values = blocks.split([2, 2, 4, 128], -1)
    scales = _signed(_fields(low, 4, 1) | _fields(high, 2, 1) << 4)
    return _two_level("iq4", _fields(values, 4, 16), scales, _as(super_scales))


def _mxfp4(blocks: Tensor) -> Quantized:
    scales = _as(blocks[..., :1], torch.float8_e8m0fnu)
    return Quantized("mxfp4", _fields(blocks[..., 1:], 4, 16), scales, 32)


def _nvfp4(blocks: Tensor) -> Quantized:
    scales = _as(blocks[..., :4] & 127, torch.float8_e4m3fn)
    return Quantized("nvfp4", _fields(blocks[..., 4:], 4, 8), scales, 16)


class Type(NamedTuple):
    unpack: Callable[[Tensor], Quantized]
    widened_bits: float | None = None  # For each weight, if it borrows a larger type's kernel.


TYPES = {
    "Q4_0": Type(_q4_0),
    "Q8_0": Type(_q8_0),
    "Q4_K": Type(_q4_k),
    "Q5_K": Type(_q5_k),
    "Q6_K": Type(_q6_k),
    "IQ4_NL": Type(_iq4_nl),
    "IQ4_XS": Type(_iq4_xs),
    "MXFP4": Type(_mxfp4),
    "NVFP4": Type(_nvfp4),
    "Q4_1": Type(_q4_1, 5.5),
    "Q5_0": Type(_q5_0, 6.5),
    "Q5_1": Type(_q5_1, 6.5),
    "Q3_K": Type(_q3_k, 6.5625),
}


def with_columns(weight: Quantized, selection: Selection) -> Quantized | None:
    """None if it would cut the 32 columns of a two-level kind, which cannot always hold a zero."""
    columns = torch.arange(weight.shape[1])[selection]
    if torch.equal(columns, torch.arange(weight.shape[1])):
        return weight
    values = weight.values[:, selection]
    if weight.super_scales is None:
        return assemble(weight.kind, values, weight.scales, None, columns // weight.group_size)
    starts = columns[::_UNIT] // _UNIT * _UNIT
    if not torch.equal(columns, (starts[:, None] + torch.arange(_UNIT)).flatten()):
        return None
    # Where a super-group is cut, all become smaller.
    supers = starts // weight.super_size
    borders = (supers.diff().nonzero().flatten() + 1) * _UNIT
    size = math.gcd(weight.super_size, *borders.tolist())
    groups = compact(columns[:: weight.group_size] // weight.group_size)
    supers = supers[:: size // _UNIT]
    return replace(
        weight,
        values=values,
        scales=weight.scales[:, groups],
        mins=None if weight.mins is None else weight.mins[:, groups],
        super_size=size,
        super_scales=weight.super_scales[:, supers],
        super_mins=None if weight.super_mins is None else weight.super_mins[:, supers],
    )
