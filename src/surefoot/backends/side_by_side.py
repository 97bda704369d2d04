"""A matrix whose outputs are not all in one format, as q, k and v often are in a GGUF file."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from surefoot.backends.ops import Backend, Matrix


class SideBySide(NamedTuple):
    """Every backend's `linear` takes it in place of a matrix."""

    parts: Sequence[Matrix]
    gated: bool = False  # The first of two parts, with its activation, multiplies the second.

    def linear(self, ops: Backend, x: Tensor, residual: Tensor | None) -> Tensor:
        results = [ops.linear(x, part) for part in self.parts]
        joined = ops.multiply(*results) if self.gated else ops.concat(results)
        return joined if residual is None else ops.add(joined, residual)
