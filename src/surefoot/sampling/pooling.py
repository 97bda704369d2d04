"""Turns a forward pass into pooled states. For a pooling model, it takes the verifier's place."""

import numpy as np

from surefoot.core.batch import Batch, Step
from surefoot.core.messages import Update
from surefoot.core.pooling import Pool
from surefoot.core.sequence import Seq
from surefoot.sampling.rules import Rules
from surefoot.sampling.walk import Walk
from surefoot.workers.worker import Runner

_NOT_FINITE = "The model's states are not finite. Its weights may be damaged, or overflow --dtype."


class PoolingStep:
    """The engine calls it as it does a `Verifier`. Only `commit` changes the sequences."""

    pending_draws = outputs = 0

    def __init__(self, target: Runner, sequences: list[Rules], batch: Batch) -> None:
        self.batch = batch
        self.rows = sum([span.rows for span in batch])
        self._target = target
        self._sequences = sequences
        self._answers: list[tuple[Walk, Pool, bytes]] = []

    def launch(self) -> None:
        self._target.launch(Step(self.batch))

    def sample(self) -> None:
        walks, asks, row = [], [], 0
        for rules, span in zip(self._sequences, self.batch, strict=True):
            seq, offset = rules.seq, row - span.start
            row += span.rows
            pooling = seq.submit.pooling
            assert pooling
            # After a preemption, the rows that have been pooled may be computed again.
            first, end = seq.unscored - 1, min(span.start + span.rows, pooling.end)
            if first < end and not seq.ended:
                rows = range(offset + first, offset + end)
                walks.append(Walk(rules, span))
                asks.append(Pool(pooling, rows, seq.pooled, end == pooling.end))
        if asks:
            self._answers = list(zip(walks, asks, self._target.pool(asks), strict=True))

    def add_placeholders(self) -> list[Seq]:
        return []

    def commit(self) -> tuple[list[Update], list[Walk]]:
        """The updates of the sequences that end, and a walk for each."""
        ended = []
        for walk, ask, answer in self._answers:
            seq, update = walk.rules.seq, walk.update
            seq.pooled = answer
            seq.unscored += len(ask.rows)
            if ask.is_last and not seq.ended:
                if np.isfinite(np.frombuffer(answer, np.float32)).all():
                    update.finish, update.pooled = "stop", answer
                else:
                    update.finish, update.error = "error", _NOT_FINITE
                ended.append(walk)
        return [walk.update for walk in ended], ended
