"""Stacks matrices that read the same input, so that one matmul serves them all."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.backends.dequantize import dense
from surefoot.backends.weights import FP4_GROUP_SIZES, Kind, Quantized, Weight

_NESTED = ({"int4", "int8"}, {"q4_k", "q5_k"})


def fuse(parts: Sequence[Weight], inputs: int) -> Weight:
    """No weight is rounded. A mix of kinds is widened to float32, unless one holds the other."""
    if len(parts) == 1:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, Quantized)]
    kinds = {part.kind for part in quantized}
    if len(quantized) < len(parts) or (len(kinds) > 1 and kinds not in _NESTED):
        return torch.cat([dense(part, inputs) for part in parts])
    if quantized[0].kind in FP4_GROUP_SIZES:  # It has neither act-order nor a choice of groups.
        return _stacked(quantized)
    if quantized[0].super_scales is not None:
        return _two_level(quantized, "q5_k" if len(kinds) > 1 else quantized[0].kind)
    if len(kinds) > 1:
        quantized = [_as_int8(part) for part in quantized]
    if not all(torch.equal(_order(part), _order(quantized[0])) for part in quantized):
        quantized = _side_by_side(quantized)

    size = _common_group_size(quantized) or quantized[0].shape[1]
    return _stacked([_regroup(part, size) for part in quantized])


def _stacked(parts: Sequence[Quantized]) -> Quantized:
    symmetric = all(part.zeros is None for part in parts)
    output_scales = [part.output_scales for part in parts if part.output_scales is not None]
    return replace(
        parts[0],
        values=torch.cat([part.values for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=None if symmetric else torch.cat([_zeros(part) for part in parts]),
        output_scales=torch.cat(output_scales) if output_scales else None,
    )


def _two_level(parts: Sequence[Quantized], kind: Kind) -> Quantized:
    size = math.gcd(*(part.super_size for part in parts))

    def joined(field: str, of_supers: bool = False) -> Tensor | None:
        if getattr(parts[0], field) is None:
            return None
        starts = torch.arange(0, parts[0].shape[1], size)
        return torch.cat(
            [
                getattr(part, field)[:, starts // part.super_size if of_supers else slice(None)]
                for part in parts
            ]
        )

    return replace(
        _stacked(parts),
        kind=kind,
        mins=joined("mins"),
        super_size=size,
        super_scales=joined("super_scales", of_supers=True),
        super_mins=joined("super_mins", of_supers=True),
    )


def _order(part: Quantized) -> Tensor:
    return torch.arange(part.shape[1], dtype=torch.int32) if part.order is None else part.order


def _zeros(part: Quantized) -> Tensor:
    if part.zeros is not None:
        return part.zeros
    return torch.full(part.scales.shape, 8 if part.kind == "int4" else 128, dtype=torch.uint8)


def _as_int8(part: Quantized) -> Quantized:
    if part.kind == "int8":
        return part
    zeros = None if part.zeros is None else part.zeros + 120
    return replace(part, kind="int8", values=part.values + 120, zeros=zeros)


def _common_group_size(parts: Sequence[Quantized]) -> int:
    """Zero if each part is one group, which any size can divide."""
    return math.gcd(*(part.group_size for part in parts if part.scales.shape[1] > 1))


def _regroup(part: Quantized, size: int) -> Quantized:
    old_group = torch.arange(0, part.shape[1], size) // part.group_size
    zeros = None if part.zeros is None else part.zeros[:, old_group]
    return replace(part, scales=part.scales[:, old_group], zeros=zeros, group_size=size)


def _side_by_side(parts: Sequence[Quantized]) -> list[Quantized]:
    """For parts in different act-orders: lay them out block-diagonally, with zeros between."""
    size = _common_group_size(parts) or 32
    parts = [_regroup(part, size) for part in parts]
    # A short last group is filled up with its last input, at a weight of zero.
    orders = [
        torch.cat([order, order[-1:].expand(-len(order) % size)]) for order in map(_order, parts)
    ]
    order = torch.cat(orders)
    placed, before = [], 0
    for part in parts:
        after = len(order) // size - before - part.scales.shape[1]
        zero = torch.zeros_like(part.values[:, :1]) if part.kind == "fp8" else _zeros(part)[:, -1:]
        values = torch.cat([part.values, zero.expand(-1, -part.shape[1] % size)], dim=1)
        placed.append(
            replace(
                part,
                values=pad(values, (before * size, after * size)),
                scales=pad(part.scales, (before, after)),
                zeros=None if part.zeros is None else pad(part.zeros, (before, after)),
                order=order,
            )
        )
        before += part.scales.shape[1]
    return placed
