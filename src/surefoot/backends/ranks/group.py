"""What the ranks of one model can do together."""

from collections.abc import Sequence
from functools import reduce
from typing import Protocol

import torch
from msgspec import Struct
from torch import Tensor

LOOPBACK = "127.0.0.1"

Address = str | tuple[str, int]  # A file, or a host and a port.


class RankSpec(Struct, frozen=True):
    """All that a rank needs to find the others."""

    rank: int
    size: int
    rendezvous: Address
    host: str = LOOPBACK  # This rank's own address: the only one that it listens on.
    shared_memory: bool = True


def add_in_pairs(parts: Sequence[Tensor]) -> Tensor:
    """The one order in which ranks, and the leaves of a matrix, are added."""
    while len(parts) > 1:
        parts = [reduce(torch.add, parts[i : i + 2]) for i in range(0, len(parts), 2)]
    return parts[0]


class Group(Protocol):
    """Every rank makes the same calls in the same order, on contiguous float32 `[rows, width]`.

    A call waits for as long as the others live, and raises a RuntimeError once one has gone.
    """

    rank: int
    size: int
    transport: str

    def sum(self, part: Tensor, out: Tensor) -> None:
        """Add the ranks' parts in pairs, for any shape: ((0 + 1) + (2 + 3)) + ((4 + 5) + 6)."""

    def join(self, part: Tensor, widths: Sequence[int], out: Tensor) -> None:
        """On every rank, all ranks' parts side by side."""

    def gather(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        """On rank 0, all ranks' parts side by side, until the next call. Elsewhere, no rows."""

    def check(self) -> None:
        """Raises `RankLost` if work that was only queued has failed. Any thread may call it."""

    def close(self) -> None:
        """Leave. Any thread may call it, which also ends this rank's present wait."""


def join_runs(group: Group, part: Tensor, widths: Sequence[int], out: Tensor) -> None:
    """`Group.join`, for rows that each hold one or more runs of the rank's width."""
    group.join(part.view(-1, widths[group.rank]), widths, out.view(-1, sum(widths)))
