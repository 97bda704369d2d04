"""A draft head and its KV, in this process."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from surefoot.backends.faults import device_errors
from surefoot.backends.ops import Rows
from surefoot.core.batch import Batch, Span
from surefoot.core.config import EngineConfig, max_rows, scratch_slots
from surefoot.core.draws import Draw, Ranking
from surefoot.models.caches import Caches, LayerCaches
from surefoot.models.heads import Head
from surefoot.models.heads.base import UNCOVERED
from surefoot.workers.head_states import StateStore, own_slots, parent_slots


class LocalHead:
    """`surefoot.workers.worker.HeadRunner` describes the methods.

    Every row reads the state in its parent's slot. A drafted row leaves its state in its own slot,
    which the target has yet to compute, and so will overwrite.
    """

    recurrent = False

    def __init__(
        self,
        head: Head,
        store: StateStore,
        target_caches: Sequence[LayerCaches],
        config: EngineConfig,
        pages: int,
        context: int,
    ) -> None:
        self.vocab_size, self.context = head.vocab_size, context
        self.stages, self.depth, self.attends = len(head.outputs), head.depth, bool(head.keeps)
        self._head, self._store, ops = head, store, head.ops
        self.borrows, scratch = head.borrows, len(scratch_slots(config))
        caches = target_caches if head.borrows else Caches(ops, head.keeps, pages, scratch).layers
        taps = len(head.taps)
        tapped = torch.zeros(taps, max_rows(config), store.width // taps, device=ops.device)
        own = torch.zeros(1, max_rows(config), head.hidden_size, device=ops.device)
        self._passes = [
            _compile(head, stage, own if stage else tapped, caches, config.enforce_eager)
            for stage in range(self.stages)
        ]
        self._token_ids = None if head.token_ids is None else head.token_ids.to(ops.device)
        self._full_logits = torch.empty(0, head.vocab_size, device=ops.device)

        # Of the last pass.
        self._stage = 0
        self._slots: list[int] = []
        self._result = self._logits = torch.empty(0)

    @device_errors()
    def forward(self, batch: Batch) -> None:
        depth = len(batch[0].branches[0].slots) if batch[0].branches else 0
        self._stage, self._slots = min(depth, self.stages - 1), own_slots(batch)
        states = self._store.read(parent_slots(batch))
        rows = _at_last_computed(batch) if self.borrows else batch
        self._result = self._passes[self._stage](rows, states)

    @device_errors()
    def project(self, rows: Sequence[int]) -> None:
        head, results = self._head, self._result.index_select(0, self._store.index(rows))
        self._store.write([self._slots[row] for row in rows], results[:, -head.hidden_size :])
        self._logits = self._by_token(head.logits(self._stage, results))

    def rank(self, draws: Sequence[Draw], count: int) -> list[Ranking]:
        return self._head.ops.rank(self._logits, draws, count)

    def close(self) -> None:
        del self._head, self._store, self._passes, self._full_logits, self._result, self._logits

    def _by_token(self, logits: Tensor) -> Tensor:
        """The noise, the penalties and the masks all go by the target's token ids."""
        if self._token_ids is None:
            return logits
        if len(logits) > len(self._full_logits):
            self._full_logits = logits.new_full((len(logits), self.vocab_size), UNCOVERED)
        return self._full_logits[: len(logits)].scatter_(
            1, self._token_ids.expand_as(logits), logits
        )


def _at_last_computed(batch: Batch) -> Batch:
    """Each row as a span of its own, at the position before its own or before its tree's root."""
    spans = []
    for span in batch:
        root = span.start + len(span.tokens) - 1
        rows = [*enumerate(span.tokens, span.start), *((root, b.token) for b in span.branches)]
        spans += [
            Span(span.pages, max(position - 1, 0), [token], window_pages=span.window_pages)
            for position, token in rows
        ]
    return spans


def _compile(
    head: Head, stage: int, inputs: Tensor, caches: Sequence[LayerCaches], eager: bool
) -> Callable[[Batch, Tensor], Tensor]:
    """One stage, as a function of a batch and of its rows' stored states."""
    parts, rows, width = inputs.shape

    def forward(rows: Rows) -> Tensor:
        return head.forward(stage, [head.ops.feed(part, rows) for part in inputs], rows, caches)

    run = head.ops.compile(forward, rows, eager)

    def prepared(batch: Batch, states: Tensor) -> Tensor:
        by_part = states[:, : parts * width].unflatten(1, (parts, width)).transpose(0, 1)
        inputs[:, : len(states)] = by_part
        head.prepare(batch)
        return run(batch)

    return prepared
