"""A model as its own draft: the same layers, over int4 copies of its float matrices."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from surefoot.backends.ops import Backend, Experts, Join, Matrix, Rows
from surefoot.backends.side_by_side import SideBySide
from surefoot.core.batch import Span, pages_for
from surefoot.models.model import Model

_BITS_PER_WEIGHT = 4.5  # With a float16 scale for every 32.
# An int4 output layer alone would nearly double a draft's divergence from its target. So it only
# picks a short list of this many tokens for each row, which then get their exact logits.
_SHORT_LIST = 16
_LOOKUPS = 1024  # The most rows of the output layer that one pass looks up.


def self_draft_bytes(model: Model) -> int:
    return int(sum([weights for _, weights in model.float_matrices]) * _BITS_PER_WEIGHT / 8)


def mostly_floats(model: Model) -> bool:
    """Whether most of its bytes lie in matrices that a self-draft would round."""
    weights = sum([count for _, count in model.float_matrices])
    dtype: torch.dtype = getattr(torch, model.ops.precision)
    return weights * dtype.itemsize > model.weight_bytes / 2


def self_draft(model: Model) -> Model:
    """It shares all else with `model`, and so can run on that model's caches."""
    draft = model.with_ops(cast(Backend, _Int4Ops(model)))
    draft.weight_bytes = self_draft_bytes(model)
    draft.images = None  # It reads no prompt.
    return draft


class _Int4Ops:
    """A model's backend, with the copies in place of the matrices that have one."""

    def __init__(self, model: Model) -> None:
        self._ops = ops = model.ops
        self._copies = {id(matrix): ops.to_int4(matrix) for matrix, _ in model.float_matrices}
        self._experts: dict[int, Experts] = {}  # A backend may know them by their identity.

        def head_errors(rows: Rows) -> Tensor:
            rounded = ops.embed(self._copy(model.head), rows, scale=-1.0)
            return ops.add(ops.embed(model.head, rows), rounded)

        self._head_errors = ops.compile(head_errors, _LOOKUPS, eager=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if isinstance(matrix, SideBySide):
            return matrix.linear(cast(Backend, self), x, residual)
        return self._ops.linear(x, self._copy(matrix), residual)

    def experts(
        self,
        x: Tensor,
        routes: Tensor,
        experts: Experts,
        residual: Tensor | None = None,
        join: Join | None = None,
    ) -> Tensor:
        if id(experts) not in self._experts:
            ups, downs = map(self._copy, experts.ups), map(self._copy, experts.downs)
            self._experts[id(experts)] = Experts(list(ups), list(downs))
        return self._ops.experts(x, routes, self._experts[id(experts)], residual, join)

    def logits(
        self, states: Tensor, rows: Sequence[int], head: Matrix, cap: float | None = None
    ) -> Tensor:
        logits = self._ops.logits(states, rows, self._copy(head))
        if id(head) in self._copies:
            size = _LOOKUPS // _SHORT_LIST
            for first in range(0, len(rows), size):
                self._correct(logits[first : first + size], states[list(rows[first:][:size])])
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _correct(self, logits: Tensor, states: Tensor) -> None:
        best = logits.topk(min(_SHORT_LIST, logits.shape[1]), sorted=False).indices
        errors = self._head_errors(
            [Span([0] * pages_for(best.numel()), 0, best.flatten().tolist())]
        )
        logits.scatter_add_(1, best, (errors.view(*best.shape, -1) @ states[..., None])[..., 0])

    def _copy(self, matrix: Matrix) -> Matrix:
        return self._copies.get(id(matrix), matrix)
