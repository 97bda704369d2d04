"""The LoRA adapters that one rank holds for the target, and the choice of them for each pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from surefoot.backends.ops import Adapter, Backend, Pass
from surefoot.checkpoints.peft_tensors import AdapterTensors
from surefoot.core.adapters import AdapterFiles
from surefoot.core.batch import Batch
from surefoot.core.orders import LoadAdapter, UnloadAdapter
from surefoot.models.sites import Sites


def pack_adapter(backend: Backend, sites: Sites, files: AdapterFiles) -> Adapter:
    return backend.adapter(sites.terms(AdapterTensors(files, getattr(torch, backend.precision))))


class Adapters:
    """They are selected only while the target computes, since draft heads share its matrices."""

    def __init__(self, backend: Backend, sites: Sites, max_rows: int) -> None:
        self._loaded: dict[str, Adapter] = {}  # By their digests.
        self._backend, self._sites, self._max_rows = backend, sites, max_rows
        self._runs: list[tuple[str, int]] = []  # Of the last pass: each span's adapter and rows.

    def __contains__(self, digest: str) -> bool:
        return digest in self._loaded

    def allow(self) -> None:
        """Precedes the compiling of the target's passes."""
        self._backend.allow_adapters(self._sites.matrices, self._max_rows)

    def prepare(self, order: LoadAdapter | UnloadAdapter) -> Callable[[], None]:
        """As `LocalWorker.prepare`."""
        loaded = dict(self._loaded)
        if isinstance(order, UnloadAdapter):
            loaded.pop(order.digest, None)
        elif order.files.digest not in loaded:
            loaded[order.files.digest] = pack_adapter(self._backend, self._sites, order.files)

        def commit() -> None:
            self._loaded = loaded

        return commit

    def applied_to(self, forward: Pass) -> Pass:
        def run(batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
            self._runs = [(span.adapter, span.rows) for span in batch]
            with self._selected(self._runs):
                return forward(batch, last_tokens)

        return run

    @contextmanager
    def selected_for(self, rows: Sequence[int]) -> Iterator[None]:
        """For work on some rows of the last pass, in this order."""
        by_row = [digest for digest, count in self._runs for _ in range(count)]
        with self._selected([(by_row[row], 1) for row in rows]):
            yield

    @contextmanager
    def _selected(self, runs: list[tuple[str, int]]) -> Iterator[None]:
        if any([digest for digest, _ in runs]):
            loaded = self._loaded
            self._backend.select_adapters([(loaded[d] if d else None, n) for d, n in runs])
        try:
            yield
        finally:
            self._backend.select_adapters(())
