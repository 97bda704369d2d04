"""Runs a forward pass: by replaying the smallest graph that has room for its rows, or eagerly."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from surefoot.backends.cuda.device import Device, Graph
from surefoot.backends.cuda.rows import Rows, lay_out
from surefoot.core.batch import PAGE_SIZE, Batch

# Above the largest, the GPU is busy for longer than it takes to launch the kernels one by one.
GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 896, 1024)
PLAN_WORDS = 1 << 20  # Room for the pages of some thirty million tokens.


class Passes:
    """A function of a batch. Its result lasts until the next call."""

    def __init__(
        self, device: Device, forward: Callable[[Rows], Tensor], max_rows: int, eager: bool
    ) -> None:
        self._device = device
        self._forward = forward
        self._max_rows = max_rows
        self._sizes = [] if eager else sorted({min(size, max_rows) for size in GRAPH_ROWS})
        self._plan = device.empty(0 if eager else PLAN_WORDS, dtype=torch.int32)
        self._graphs: dict[int, Graph] = {}
        if not eager:
            self._plan.zero_()  # Every row is padding, so the passes before capture write no KV.
            device.wait()  # Kernels read the plan without waiting for earlier ones.
            # The largest first, so that the others fit into the memory that it has taken.
            sizes = self._sizes[::-1]
            graphs = device.capture(
                [partial(forward, Rows(self._plan, size, size)) for size in sizes]
            )
            self._graphs = dict(zip(sizes, graphs, strict=True))

    def __call__(self, batch: Batch) -> Tensor:
        with self._device.entered():
            return self._run(batch)

    def _run(self, batch: Batch) -> Tensor:
        count = sum(span.rows for span in batch)
        assert 0 < count <= self._max_rows
        index = bisect_left(self._sizes, count)
        padded = self._sizes[index] if index < len(self._sizes) else count
        plan, split_rows = lay_out(batch, padded)
        if padded in self._graphs and len(plan) <= len(self._plan):
            replay, result = self._graphs[padded]
            self._device.upload(plan, self._plan)
            self._device.progress += 1
            replay()
        else:
            # As much room as in a graph, so that the step which sizes the KV pool has taken it.
            split_rows = max(split_rows, min(padded, GRAPH_ROWS[-1]))
            result = self._forward(Rows(self._device.upload(plan), padded, split_rows))
        # No token is drawn after most chunks of a prompt. Without this, their time and their faults
        # would be charged to a later step.
        if any(len(span.tokens) >= PAGE_SIZE for span in batch):
            self._device.wait()
        return result[:count]
