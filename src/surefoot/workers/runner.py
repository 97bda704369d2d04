"""One model and its KV, in this process."""

from collections.abc import Sequence

import torch

from surefoot.core.batch import Batch
from surefoot.core.config import EngineConfig
from surefoot.core.draws import Draw, Drawn, Ranking, Report, Score
from surefoot.models import Model
from surefoot.workers.head_states import StateStore
from surefoot.workers.worker import kv_pages, max_rows


class LocalRunner:
    """`surefoot.workers.worker.Runner` describes the methods."""

    def __init__(
        self,
        model: Model,
        config: EngineConfig,
        pages: int,
        context: int,
        store: StateStore | None = None,
    ) -> None:
        self.vocab_size = model.vocab_size
        self.context = context
        self.draws_ahead = model.ops.draws_ahead
        self._model = model
        self._backend = model.ops
        self._store = store
        size, rows, eager = kv_pages(config, pages), max_rows(config), config.enforce_eager
        self._caches = [
            self._backend.kv_cache(size, model.kv_heads, model.head_dim)
            for _ in range(model.layers)
        ]
        if store:
            self._forward = store.compile(self._caches, size, rows, eager)
        else:
            self._forward = model.compile(self._caches, rows, eager)
        self._states = self._logits = torch.empty(0)

    def forward(self, batch: Batch) -> None:
        self._states = self._forward(batch)

    def project(self, rows: Sequence[int]) -> None:
        self._logits = self._model.logits(self._states, rows)

    def draw(self, draws: Sequence[Draw]) -> list[Drawn]:
        return self._backend.draw(self._logits, draws)

    def score(
        self, rows: Sequence[int], tokens: Sequence[int], report: Report
    ) -> list[Score | None]:
        return self._backend.score(self._logits, rows, tokens, report)

    def rank(self, draws: Sequence[Draw], count: int) -> list[Ranking]:
        return self._backend.rank(self._logits, draws, count)

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._backend.copy_slots(self._caches, sources, targets)
        if self._store:
            self._store.copy_slots(sources, targets)

    def close(self) -> None:
        del self._model, self._backend, self._store
        del self._caches, self._forward, self._states, self._logits
