"""How long a pass takes on this machine, learnt from the passes that run anyway."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.core.batch import Batch

Floats = NDArray[np.float64]


class Work(NamedTuple):
    rows: int
    outputs: int  # Rows that go through the output layer.
    attended: float  # The sum of the rows' contexts, which attention computes on.
    read: float  # The sum of the spans' contexts, which attention reads.
    spans: int

    @classmethod
    def of(cls, batch: Batch, outputs: int) -> "Work":
        rows = attended = read = 0
        for span in batch:
            chain, drafts = len(span.tokens), len(span.branches)
            end = span.start + chain
            rows += chain + drafts
            attended += chain * (end - chain // 2) + drafts * end
            read += end
        return cls(rows, outputs, attended, read, len(batch))


# A pass costs a sum of terms: a constant, a slope between each two knots, a step for each block of
# rows begun (matrix units work on whole blocks), and a price for each other field of `Work`.
_KNOTS = np.array([1, 4, 8, 16, 32, 64, 128, math.inf])
_BLOCKS = np.array([16, 32])
_PRIOR = np.log([1.0, *[0.01] * 4, *[0.02] * 3, 0.05, 0.1, 0.003, 1e-5, 6e-5, 0.003])
_ROW_TERMS = len(_KNOTS) + len(_BLOCKS)

# Standard deviations, in logs.
_NOISE = 0.08  # Of one measurement.
_PACE_DRIFT = 0.02  # Of all terms together, per pass: the machine's speed changes.
_TERM_DRIFT = 0.01
_OUTLIER = 2.0  # A surprise is cut to this many of them, since a pass can be held up for any time.


class CostModel:
    """An extended Kalman filter on the logs of the terms' prices, which keeps them positive."""

    def __init__(self) -> None:
        self.measured = False
        self._logs = _PRIOR.copy()
        self._prices = np.exp(self._logs)
        size = len(_PRIOR)
        per_row = np.arange(size) > 0  # A machine that is slow at one of these is slow at all.
        self._covariance = 0.8 * np.eye(size) + 0.5 * np.outer(per_row, per_row) + 4.0
        self._drift = _TERM_DRIFT**2 * np.eye(size) + _PACE_DRIFT**2
        self._table = np.empty((0, _ROW_TERMS))

    def seconds(self, work: Work) -> float:
        return float(self._terms(work) @ self._prices)

    def added_seconds(self, rows: int, context: float, count: int) -> Floats:
        """What 0 to `count` more rows with logits add to a pass of `rows` rows."""
        by_rows = self._rows(rows + count)[rows : rows + count + 1] @ self._prices[:_ROW_TERMS]
        output, attended = self._prices[_ROW_TERMS : _ROW_TERMS + 2]
        return by_rows - by_rows[0] + np.arange(count + 1) * (output + attended * context)

    def record(self, work: Work, seconds: float) -> None:
        parts = self._terms(work) * self._prices
        expected = parts.sum()
        surprise = math.log(max(seconds, 1e-9) / expected)
        if not self.measured:
            self._logs += surprise
            self.measured, surprise = True, 0.0
        shares = parts / expected
        spread = self._covariance @ shares
        variance = shares @ spread + _NOISE**2
        limit = _OUTLIER * math.sqrt(variance)
        self._logs += spread * (min(max(surprise, -limit), limit) / variance)
        self._covariance += self._drift - np.outer(spread, spread / variance)
        self._prices = np.exp(self._logs)

    def _terms(self, work: Work) -> Floats:
        return np.concatenate([self._rows(work.rows)[work.rows], work[1:]])

    def _rows(self, last: int) -> Floats:
        """The terms that depend on the row count alone, for each count up to `last` at least."""
        if last >= len(self._table):
            rows = np.arange(2 * last + 1)[:, None]
            slopes = np.clip(rows, _KNOTS[:-1], _KNOTS[1:]) - _KNOTS[:-1]
            steps = np.maximum(rows - 1, 0) // _BLOCKS
            self._table = np.hstack([np.ones_like(rows), slopes, steps])
        return self._table
