"""Which layers one pipeline stage holds, and the states that it gets from the stage before."""

from collections.abc import Iterable, Sequence

import torch
from msgspec import Struct
from torch import Tensor

from surefoot.backends.ops import Backend, Rows
from surefoot.models.shard import Shard


class Stage(Struct, frozen=True):
    """A run of layers. The first stage also has the embedding, and the last the output layer."""

    first: int = 0
    end: int | None = None  # None in the last stage.

    @property
    def is_first(self) -> bool:
        return self.first == 0

    @property
    def is_last(self) -> bool:
        return self.end is None

    def holds(self, layer: int) -> bool:
        return self.first <= layer and (self.end is None or layer < self.end)


ALL_LAYERS = Stage()
NO_LAYERS = Stage(-1, -1)


class Inbox:
    """A stage's input: the residual stream, and the states at the taps of earlier layers.

    They stay in float32, so a cut changes no bit.
    """

    def __init__(self, stage: Stage, shard: Shard, ops: Backend) -> None:
        self.taps: Sequence[int] = ()  # All that travel on, from whichever stage has them.
        self.width = 0  # Of a row that arrives.
        self._stage, self._group, self._ops = stage, shard.group, ops
        self._parts: dict[int, Tensor] = {}  # By tap.

    def open(self, taps: Iterable[int], max_rows: int, hidden_size: int) -> None:
        """Precedes the compiling of any pass."""
        first, self.taps = self._stage.first, sorted(set(taps))
        arriving = [first, *(tap for tap in self.taps if tap < first)] if first else []
        self.width = len(arriving) * hidden_size
        # Only a stage's first rank is filled. Adding -0 keeps every bit, so a sum broadcasts.
        shape, device = (max_rows, hidden_size), self._ops.device
        self._parts = {tap: torch.full(shape, -0.0, device=device) for tap in arriving}

    def fill(self, states: Tensor) -> None:
        """With the result of a pass of the stage before."""
        if self._group and self._group.rank:
            return
        parts = states.chunk(len(self._parts), dim=1)
        for buffer, part in zip(self._parts.values(), parts, strict=True):
            buffer[: len(part)] = part

    def read(self, rows: Rows) -> dict[int, Tensor]:
        """As activations, by tap. The residual stream is the tap of the stage's first layer."""
        return {tap: self.read_tap(tap, rows) for tap in self._parts}

    def read_tap(self, tap: int, rows: Rows) -> Tensor:
        own = self._ops.feed(self._parts[tap], rows)
        return self._ops.sum_ranks(own, self._group) if self._group else own

    def outgoing(self, x: Tensor, tapped: dict[int, Tensor]) -> Tensor:
        """What the next stage is to be filled with."""
        carried = [tapped[tap] for tap in self.taps if tap in tapped]
        return self._ops.concat([x, *carried]) if carried else x
