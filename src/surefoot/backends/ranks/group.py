"""What the ranks of one model can do together."""

from collections.abc import Sequence
from typing import Protocol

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


class Group(Protocol):
    """Every rank makes the same calls in the same order, on contiguous float32 `[rows, width]`.

    A call waits for as long as the others live, and raises a RuntimeError once one has gone.
    """

    rank: int
    size: int
    transport: str

    def sum(self, part: Tensor, out: Tensor) -> None:
        """Add all ranks' parts in the order of the ranks, so that no shape changes the bits."""

    def gather(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        """On rank 0, all ranks' parts side by side, until the next call. Elsewhere, no rows."""

    def check(self) -> None:
        """Raises `RankLost` if work that was only queued has failed. Any thread may call it."""

    def close(self) -> None:
        """Leave. Any thread may call it, which also ends this rank's present wait."""
