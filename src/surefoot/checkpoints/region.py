"""The part of a matrix that one rank reads."""

from typing import NamedTuple

import torch
from torch import Tensor

# Places along one axis: a slice with both of its ends, or int64 indices in any order.
Selection = slice | Tensor


class Region(NamedTuple):
    rows: Selection  # Outputs,
    columns: Selection  # and inputs.

    @classmethod
    def whole(cls, outputs: int, inputs: int) -> "Region":
        return cls(slice(0, outputs), slice(0, inputs))

    def of(self, matrix: Tensor) -> Tensor:
        return matrix[self.rows][:, self.columns]


def compact(indices: Tensor) -> Selection:
    """A slice if one will do, since indices take an element at a time."""
    start, stop = int(indices[0]), int(indices[0]) + len(indices)
    return slice(start, stop) if torch.equal(indices, torch.arange(start, stop)) else indices


def tiles(picks: Selection, size: int, stored_size: int = 1) -> tuple[Selection, Selection]:
    """For an axis on which each `size` values are packed into `stored_size` elements.

    Returns the elements that hold the picks, and the picks' places among their unpacked values.
    """
    if isinstance(picks, slice):
        first, end = picks.start // size, -(-picks.stop // size)
        places = slice(picks.start - first * size, picks.stop - first * size)
        return slice(first * stored_size, end * stored_size), places
    needed, tile = (picks // size).unique(return_inverse=True)
    stored = needed[:, None] * stored_size + torch.arange(stored_size)
    return compact(stored.flatten()), tile * size + picks % size
