"""A matrix whose outputs are not all in one format, as q, k and v often are in a GGUF file."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from surefoot.backends.ops import Backend, Matrix


class SideBySide(NamedTuple):
    """Every backend's `linear` takes it in place of a matrix."""

    parts: Sequence[Matrix]

    def linear(self, ops: Backend, x: Tensor, residual: Tensor | None) -> Tensor:
        joined = ops.concat([ops.linear(x, part) for part in self.parts])
        return joined if residual is None else ops.add(joined, residual)
