"""Matrices whose inputs are divided among ranks: output and down projections, and experts.

Each gives every rank the whole result, with the bits of one rank. Either the ranks add their parts
of each sum in the order in which one rank does, or they share no sum at all.
"""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from surefoot.backends.ops import Backend, Experts, Matrix
from surefoot.backends.ranks import Group
from surefoot.models.shard import UNCUT, Cut


@dataclass(frozen=True)
class JoinedProjection:
    """Ranks gather the inputs, each computes some of the outputs, and they gather those.

    One rank gathers nothing, so there it is a plain matrix.
    """

    matrix: Matrix
    inputs: Cut = UNCUT
    outputs: Cut = UNCUT

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
        own = None if residual is None else self.outputs.take(ops, residual)
        return self.outputs.join(ops, ops.linear(self.inputs.join(ops, x), self.matrix, own))


@dataclass(frozen=True)
class SummedProjection:
    """Each rank holds an equal number of the matrix's leaves, so one all-reduce ends the tree."""

    matrix: Matrix
    bias: Tensor | None
    group: Group

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = ops.sum_ranks(ops.linear(x, self.matrix), self.group)
        y = y if self.bias is None else ops.activate(y, self.bias, None)
        return y if residual is None else ops.add(y, residual)


Projection = JoinedProjection | SummedProjection


@dataclass(frozen=True)
class JoinedExperts:
    """Ranks divide the outputs of both matrices of every expert, and gather them after each.

    A tree would make one rank keep eight results for each row and expert, and not one.
    """

    matrices: Experts
    inner: Cut
    outputs: Cut

    def __call__(
        self, ops: Backend, x: Tensor, routes: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        own = None if residual is None else self.outputs.take(ops, residual)
        top_k = routes.shape[1] // 2
        join = partial(self.inner.join, ops, runs=top_k) if self.inner.group else None
        return self.outputs.join(ops, ops.experts(x, routes, self.matrices, own, join))
