"""One quantized matrix in a checkpoint, and the steps of unpacking that the formats share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.backends.weights import FP4_GROUP_SIZES, Kind, Quantized
from surefoot.checkpoints.region import Part, Region
from surefoot.checkpoints.tensors import FLOATS, Tensors
from surefoot.core.errors import CheckpointError

INDICES = (torch.int32, torch.int64)
# The value that stands for zero, if symmetric.
_MIDDLES = {"int4": 8, "int8": 128, "fp8": 0, "mxfp4": 0, "nvfp4": 0}


@dataclass(frozen=True)
class Module:
    """One linear layer's tensors. A format reads only `region` of the weights, but all scales."""

    tensors: Tensors
    name: str
    outputs: int
    inputs: int
    region: Region

    def stored_name(self, part: str) -> str:
        return f"{self.name}.{part}"

    def has(self, part: str) -> bool:
        return self.stored_name(part) in self.tensors

    def holds(self, part: str, dtype: torch.dtype) -> bool:
        return self.tensors.holds(self.stored_name(part), dtype)

    def read(
        self,
        part: str,
        shape: Sequence[int] | None,
        dtypes: Sequence[torch.dtype] = FLOATS,
        only: Part = (),
    ) -> Tensor:
        return self.tensors.read(self.stored_name(part), shape, dtypes, only)

    def words(self, part: str, *shape: int, only: Part = ()) -> Tensor:
        return self.read(part, shape, [torch.int32], only)

    def assemble(
        self, kind: Kind, values: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor
    ) -> Quantized:
        """From the region's `values`, and the whole matrix's scales, zeros and groups."""
        rows, columns = self.region
        zeros = None if zeros is None else zeros[rows]
        return assemble(kind, values, scales[rows], zeros, groups[columns])

    def shape(self, part: str) -> list[int]:
        """The shape of a part that must be a matrix."""
        shape = self.tensors.shape(self.stored_name(part))
        if len(shape) != 2 or 0 in shape:
            raise self.error(part, f"has shape {shape}, but must be a matrix")
        return shape

    def error(self, part: str, problem: str) -> CheckpointError:
        return self.tensors.error(self.stored_name(part), problem)

    def bits(self, part: str, axis: int) -> int:
        """The width of the fields packed along the inputs. It may differ from module to module."""
        shape = self.shape(part)
        for bits in (4, 8):
            if shape[axis] == word_count(self.inputs, bits):
                return bits
        raise self.error(
            part,
            f"has shape {shape}, but config.json implies {self.inputs} inputs of 4 or 8 bits",
        )

    def groups(self, part: str, length: int, count: int, sizes: Iterable[int]) -> Tensor:
        """The group of each of `length` items, by the declared size that makes `count` groups."""
        for size in (*sizes, length):
            if size > 0 and math.ceil(length / size) == count:
                return torch.arange(length) // min(size, length)
        raise self.error(
            part, f"has {count} groups for {length} values, which does not fit the group size"
        )

    def stored_groups(self, part: str, count: int) -> Tensor:
        """The group of each input, where act-order has shuffled them."""
        groups = self.read(part, [self.inputs], INDICES).long()
        if groups.min() < 0 or groups.max() >= count:
            raise self.error(part, f"names groups outside the {count} that have scales")
        if not groups.bincount(minlength=count).all():
            raise self.error(part, f"leaves some of the {count} groups without inputs")
        return groups


@dataclass(frozen=True)
class StackedModule(Module):
    """One of the `count` matrices of a tensor `name`, with parts such as `name_scale_inv`."""

    count: int
    index: int

    def stored_name(self, part: str) -> str:
        return self.name + part.removeprefix("weight")

    def read(
        self,
        part: str,
        shape: Sequence[int] | None,
        dtypes: Sequence[torch.dtype] = FLOATS,
        only: Part = (),
    ) -> Tensor:
        name = self.stored_name(part)
        entry = self.tensors.shape(name)[1:] if shape is None else shape
        return self.tensors.read(name, [self.count, *entry], dtypes, (self.index, *only))


def word_count(values: int, bits: int) -> int:
    return math.ceil(values * bits / 32)


def fields(words: Tensor, bits: int) -> Tensor:
    """Split bytes or int32 words along the last axis into bytes, lowest field first."""
    octets = words.contiguous().flatten().view(torch.uint8).reshape(*words.shape[:-1], -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def integer_kind(bits: int) -> Kind:
    return "int4" if bits == 4 else "int8"


def assemble(
    kind: Kind, values: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor
) -> Quantized:
    """Lay out a matrix whose column `k` is in group `groups[k]`, as the backends need it."""
    if not groups.bincount(minlength=scales.shape[1]).all():  # A shard has only some of them.
        present, groups = groups.unique(return_inverse=True)
        scales, zeros = scales[:, present], None if zeros is None else zeros[:, present]
    if zeros is not None and bool((zeros == _MIDDLES[kind]).all()):
        zeros = None
    sizes = groups.bincount()
    size, unit = FP4_GROUP_SIZES.get(kind, int(sizes[0])), FP4_GROUP_SIZES.get(kind, 32)
    in_order = torch.equal(groups, torch.arange(len(groups)) // size)
    if in_order and (size % unit == 0 or len(sizes) == 1):
        zeros = None if zeros is None else zeros.contiguous()
        return Quantized(kind, values.contiguous(), scales.contiguous(), size, zeros)

    # Sort the columns by group, and fill each group up to a multiple of the unit by repeating its
    # last input at a weight of zero.
    widths = (sizes + unit - 1) // unit * unit
    group = torch.repeat_interleave(widths)
    place = torch.arange(len(group)) - (widths.cumsum(0) - widths)[group]
    first = (sizes.cumsum(0) - sizes)[group]
    order = groups.argsort(stable=True)[first + place.minimum(sizes[group] - 1)]
    filler = place >= sizes[group]
    # A shard that starts within a group needs only smaller groups.
    shuffled = not torch.equal(order, torch.arange(len(groups)))
    if shuffled:
        values = values[:, order]
        values[:, filler] = _MIDDLES[kind] if zeros is None else zeros[:, group[filler]]

    size = math.gcd(*widths.tolist())
    zeros = None if zeros is None else zeros[:, group[::size]].contiguous()
    scales = scales[:, group[::size]].contiguous()
    inputs = order.int() if shuffled else None
    return Quantized(kind, values.contiguous(), scales, size, zeros, inputs)
