"""Runs a forward pass: by replaying the smallest graph that has room for its rows, or eagerly."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from surefoot.backends.cuda import scans
from surefoot.backends.cuda.device import Device, Graph
from surefoot.backends.cuda.kernels import rowwise as kernels
from surefoot.backends.cuda.metadata import Field, Rows, build_metadata, fields_end
from surefoot.core.batch import Batch

# Above the largest, the GPU is busy for longer than it takes to launch the kernels one by one.
GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 896, 1024)
METADATA_WORDS = 1 << 20  # Room for the pages of some thirty million tokens.
_PLACEHOLDER_ROWS = 1024  # Per program.


class GraphRunner:
    """`surefoot.backends.ops.Pass` describes it. A call only queues work, and waits for nothing."""

    def __init__(
        self,
        device: Device,
        forward: Callable[[Rows], Tensor],
        max_rows: int,
        eager: bool,
        recurrent: bool = False,
    ) -> None:
        self._device = device
        self._forward = forward
        self._max_rows = max_rows
        self._sizes = [] if eager else sorted({min(size, max_rows) for size in GRAPH_ROWS})
        self._metadata = device.empty(0 if eager else METADATA_WORDS, dtype=torch.int32)
        self._scans = torch.empty_like(self._metadata) if recurrent else None
        self._graphs: dict[int, Graph] = {}
        if not eager:
            # Zeros make every row padding, so the warm-up passes write no KV. No kernel may write
            # them, since attention reads its work lists without waiting for earlier kernels.
            device.upload(np.zeros(fields_end(self._sizes[-1]), np.int32), self._metadata)
            if recurrent:
                device.upload(np.zeros(scans.HEADER, np.int32), self._scans)
            # The largest first, so that the others fit into the memory that it has taken.
            sizes = self._sizes[::-1]
            graphs = device.capture(
                [partial(forward, Rows(self._metadata, size, size, self._scans)) for size in sizes]
            )
            self._graphs = dict(zip(sizes, graphs, strict=True))

    def __call__(self, batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
        with self._device.guard():
            return self._run(batch, last_tokens)

    def _run(self, batch: Batch, last_tokens: Tensor | None) -> Tensor:
        device, count = self._device, sum([len(s.tokens) + len(s.branches) for s in batch])
        assert 0 < count <= self._max_rows
        index = bisect_left(self._sizes, count)
        padded = self._sizes[index] if index < len(self._sizes) else count
        metadata, split_rows = build_metadata(batch, padded)
        listed = () if self._scans is None else scans.batch_scans(batch, count)
        fits = max(len(metadata), len(listed)) <= len(self._metadata)
        graph = self._graphs.get(padded) if fits else None
        # As much room as in a graph, so that the step which sizes the KV pool has taken it too.
        split_rows = max(split_rows, min(padded, GRAPH_ROWS[-1]))
        rows = Rows(device.upload(metadata, self._metadata if graph else None), padded, split_rows)
        if self._scans is not None:
            rows = rows._replace(scans=device.upload(listed, self._scans if graph else None))
        if last_tokens is not None:
            device.launch(
                kernels.fill_placeholders,
                [cdiv(count, _PLACEHOLDER_ROWS)],
                *(rows.metadata, rows.at(Field.TOKEN), count, last_tokens),
                ROWS=_PLACEHOLDER_ROWS,
            )
        if graph is None:
            return self._forward(rows)[:count]
        device.progress += 1
        graph.replay()
        return graph.result[:count]
