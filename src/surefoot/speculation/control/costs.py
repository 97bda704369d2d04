"""How long a pass takes on this machine: timed at start, and then learnt from every pass."""

import math
from collections.abc import Callable
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.core.batch import PAGE_SIZE, Batch, Span
from surefoot.core.draws import Draw, Sampling
from surefoot.workers.worker import Ranker

Clock = Callable[[], float]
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

    @classmethod
    def decode(cls, streams: int, contexts: float) -> "Work":
        """A plain step of this many streams, which have this many tokens in all."""
        return cls(streams, streams, contexts, contexts, streams)

    @property
    def context(self) -> float:
        """The spans' mean length."""
        return self.read / self.spans

    def without_drafts(self, drafts: int) -> "Work":
        attended = self.attended - drafts * self.context
        return Work(self.rows - drafts, self.outputs - drafts, attended, self.read, self.spans)


# A pass costs a sum of terms: a constant, a slope between each two knots, a step for each block of
# rows begun (matrix units work on whole blocks), and a slope for each other field of `Work`.
_KNOTS = np.array([1, 2, 4, 6, 8, 16, 32, 64, 128, math.inf])
_BLOCKS = np.array([16, 32])
_ROW_TERMS = len(_KNOTS) + len(_BLOCKS)
# Each term's coefficient as assumed at first, in passes of one row: its mean, its own standard
# deviation, and one that it shares. Once a pass is bound by compute, all further slopes are alike.
_PRIOR, _SIGMA, _SHARED_SIGMA = np.array(
    [
        (1.0, 0.3, 0.0),  # The constant.
        (0.02, 0.2, 0.0),  # A row, from 1 to 2 rows,
        (0.02, 0.2, 0.0),  # to 4,
        (0.02, 0.15, 0.0),  # to 6,
        (0.02, 0.1, 0.2),  # to 8,
        (0.02, 0.05, 0.2),  # to 16,
        *[(0.02, 0.02, 0.2)] * 4,  # to 32, 64, 128 and beyond.
        (0.02, 0.3, 0.0),  # A block of 16 rows.
        (0.02, 0.5, 0.0),  # A block of 32.
        (0.002, 0.005, 0.0),  # `Work.outputs`
        (1e-5, 2e-5, 0.0),  # `Work.attended`
        (6e-5, 1e-4, 0.0),  # `Work.read`
        (0.003, 0.005, 0.0),  # `Work.spans`
    ]
).T

# Standard deviations, as shares.
_NOISE = 0.08  # Of one measurement.
_PACE_DRIFT = 0.02  # Of all coefficients together, per pass: the machine's speed changes.
_TERM_DRIFT = 0.005  # Of each coefficient's `_SIGMA`, per pass.
_OUTLIER = 2.0  # Errors are clipped to this many standard deviations: the machine may stall.

# An update of the filter takes long beside a quick pass, so it runs only about this often.
_RECORD_SECONDS = 0.08

_TRIAL_ROWS = (1, 4, 16, 6, 2, 8, 32, 48)


class CostModel:
    """A Kalman filter on the terms' coefficients."""

    def __init__(self, row_seconds: float) -> None:
        self._coeffs = row_seconds * _PRIOR
        variance = np.diag(_SIGMA**2)
        self._covariance = row_seconds**2 * (variance + np.outer(_SHARED_SIGMA, _SHARED_SIGMA))
        self._drift = (row_seconds * _TERM_DRIFT) ** 2 * variance
        self._table = np.empty((0, _ROW_TERMS))
        self.version = 0  # Rises when the coefficients change.
        self._skipped_seconds = 0.0  # Of the passes since the last that was learnt from.
        # The coefficients again, for `seconds` to do without numpy, which is slow on a cold cache.
        self._by_rows: dict[int, float] = {}
        self._others: list[float] = self._coeffs[_ROW_TERMS:].tolist()

    @classmethod
    def measure(cls, runner: Ranker, scratch: range, clock: Clock, limit: float) -> "CostModel":
        """Time a few sizes of pass, twice if they are quick, for about `limit` seconds."""
        pages = range(scratch.start // PAGE_SIZE, scratch.stop // PAGE_SIZE)
        trials: dict[Work, float] = {}
        began = clock()
        for rows in (1, *_TRIAL_ROWS, *_TRIAL_ROWS[1:]):
            batch = [Span(list(pages), 0, [0] * min(rows, runner.context))]
            work, started = Work.of(batch, batch[0].rows), clock()
            runner.forward(batch)
            runner.project(range(work.rows))
            runner.rank([Draw(0, 0, Sampling(), runner.vocab_size)], 1)  # Waits for a GPU.
            trials[work] = max(min(trials.get(work, math.inf), clock() - started), 1e-9)
            if rows > 1 and clock() - began > limit:
                break
        # A trial that was slower than one with more rows met a stall, so it gets that one's time.
        trials = {work: min(s for w, s in trials.items() if w.rows >= work.rows) for work in trials}
        model = cls(next(iter(trials.values())))
        for work, seconds in trials.items():
            model._update(work, seconds, outlier=math.inf)
        return model

    def seconds(self, work: Work) -> float:
        rows = work.rows
        if rows not in self._by_rows:
            self._by_rows[rows] = float(self._rows(rows)[rows] @ self._coeffs[:_ROW_TERMS])
        return self._by_rows[rows] + float(sum(map(mul, work[1:], self._others)))

    def added_seconds(self, rows: int, context: float, count: int) -> Floats:
        """What 0 to `count` more rows with logits add to a pass of `rows` rows."""
        by_rows = self._rows(rows + count)[rows : rows + count + 1] @ self._coeffs[:_ROW_TERMS]
        output, attended = self._coeffs[_ROW_TERMS : _ROW_TERMS + 2]
        each = float(output + attended * context)
        added: Floats = by_rows - by_rows[0] + each * np.arange(count + 1)
        return added

    def record(self, work: Work, seconds: float, always: bool = False) -> None:
        """Learn from a pass. Of quick passes, only a sample is used."""
        if always or self._skipped_seconds + self.seconds(work) >= _RECORD_SECONDS:
            self._update(work, seconds, _OUTLIER)
        else:
            self._skipped_seconds += seconds

    def _update(self, work: Work, seconds: float, outlier: float) -> None:
        self._skipped_seconds = 0.0
        terms = np.concatenate([self._rows(work.rows)[work.rows], work[1:]])
        coeffs, covariance = self._coeffs, self._covariance
        expected = terms @ coeffs
        spread = covariance @ terms
        variance = terms @ spread + (_NOISE * expected) ** 2
        limit = outlier * math.sqrt(variance)
        coeffs += spread * (min(max(seconds - expected, -limit), limit) / variance)
        covariance -= np.outer(spread, spread / variance)
        covariance += self._drift + np.outer(coeffs, _PACE_DRIFT**2 * coeffs)

        # None may be negative. Raising one to zero also moves those that are correlated with it.
        for _ in coeffs:
            term = coeffs.argmin()
            if coeffs[term] >= 0:
                break
            coeffs -= covariance[term] * (coeffs[term] / covariance[term, term])
            coeffs[term] = 0
        np.maximum(coeffs, 1e-12, out=coeffs)
        self._by_rows, self._others = {}, coeffs[_ROW_TERMS:].tolist()
        self.version += 1

    def _rows(self, last: int) -> Floats:
        """The terms that depend on the row count alone, for each count up to `last` at least."""
        if last >= len(self._table):
            rows = np.arange(2 * last + 1)[:, None]
            slopes = np.clip(rows, _KNOTS[:-1], _KNOTS[1:]) - _KNOTS[:-1]
            steps = np.maximum(rows - 1, 0) // _BLOCKS
            self._table = np.hstack([np.ones_like(rows), slopes, steps])
        return self._table
