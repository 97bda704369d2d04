"""The part of a matrix that one rank reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Positions along one axis: a slice with an explicit start and stop, or int64 indices in any order.
Selection = slice | Tensor
# An index into a tensor, one entry per leading axis. An integer drops its axis.
Part = Sequence[int | Selection]


class Region(NamedTuple):
    rows: Selection  # Output features.
    columns: Selection  # Input features.

    @classmethod
    def whole(cls, outputs: int, inputs: int) -> "Region":
        return cls(slice(0, outputs), slice(0, inputs))

    def of(self, matrix: Tensor) -> Tensor:
        return matrix[self.rows][:, self.columns]


def compact(indices: Tensor) -> Selection:
    """Turn consecutive indices into a slice, which is much faster to read."""
    start, stop = int(indices[0]), int(indices[0]) + len(indices)
    return slice(start, stop) if torch.equal(indices, torch.arange(start, stop)) else indices


def within(outer: Selection, inner: Selection) -> Selection:
    """The positions that `inner` selects among those of `outer`."""
    if isinstance(outer, Tensor):
        return compact(outer[inner])
    if isinstance(inner, Tensor):
        return compact(outer.start + inner)
    return slice(outer.start + inner.start, outer.start + inner.stop)


def pick(array: Any, part: Sequence[Any]) -> Any:
    """Index one axis at a time, since `array[rows, columns]` would zip two lists of indices."""
    axes: tuple[slice, ...] = ()
    for selection in part:
        array = array[(*axes, selection)]
        axes += () if isinstance(selection, int) else (slice(None),)
    return array


def tiles(selection: Selection, size: int, stored_size: int = 1) -> tuple[Selection, Selection]:
    """Locate values on an axis where each `size` of them are packed into `stored_size` elements.

    Returns the stored elements to read, and where the wanted values lie once those are unpacked.
    """
    if isinstance(selection, slice):
        first, end = selection.start // size, -(-selection.stop // size)
        places = slice(selection.start - first * size, selection.stop - first * size)
        return slice(first * stored_size, end * stored_size), places
    needed, tile = (selection // size).unique(return_inverse=True)
    stored = needed[:, None] * stored_size + torch.arange(stored_size)
    return compact(stored.flatten()), tile * size + selection % size
