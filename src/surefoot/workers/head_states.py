"""The target's states, kept for a draft head to read, or to be trained on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.backends.ops import Pass
from surefoot.core.batch import PAGE_SIZE, Batch
from surefoot.models import Model
from surefoot.models.caches import LayerCaches


class StateStore:
    """One vector per KV slot: the states at the taps, side by side.

    It is written and copied with the KV, so it follows the prefix cache and preemption.
    """

    def __init__(self, target: Model, taps: Sequence[int], least_width: int = 0) -> None:
        self.width = len(taps) * target.hidden_size  # Of the states. A vector may be longer.
        self._target = target
        self.taps = taps
        self._device = target.ops.device
        # Residual streams have outliers that float16 cannot hold.
        dtype = torch.float32 if target.ops.precision == "float32" else torch.bfloat16
        self._vectors = torch.empty(0, max(self.width, least_width), dtype=dtype)
        self.page_bytes = PAGE_SIZE * self._vectors.shape[1] * dtype.itemsize

    def compile(
        self, caches: Sequence[LayerCaches], pages: int, max_rows: int, eager: bool
    ) -> Pass:
        """Like the target's `compile`, but each pass keeps its states. `pages` is the KV's size."""
        shape = pages * PAGE_SIZE, self._vectors.shape[1]
        self._vectors = self._vectors.new_empty(shape, device=self._device)
        run = self._target.compile(caches, max_rows, eager, self.taps)
        hidden = self._target.hidden_size

        def forward(batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
            result = run(batch, last_tokens)
            self.write(own_slots(batch), result[:, hidden:])
            return result[:, :hidden]

        return forward

    def read(self, slots: Sequence[int]) -> Tensor:
        return self._vectors.index_select(0, self.index(slots))

    def write(self, slots: Sequence[int], vectors: Tensor) -> None:
        columns = self._vectors[:, : vectors.shape[1]]
        columns.index_copy_(0, self.index(slots), vectors.to(columns.dtype))

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.write(targets, self.read(sources))

    def index(self, numbers: Sequence[int]) -> Tensor:
        # A copy from pageable memory may wait for the GPU.
        index = torch.tensor(numbers, dtype=torch.int64, pin_memory=self._device.type == "cuda")
        return index.to(self._device, non_blocking=True)


def slots_of(pages: Sequence[int], start: int, end: int) -> list[int]:
    return [_slot(pages, position) for position in range(start, end)]


def own_slots(batch: Batch) -> list[int]:
    """The slot that each row writes."""
    slots = []
    for span in batch:
        slots += slots_of(span.pages, span.start, span.start + len(span.tokens))
        slots += [branch.slots[-1] for branch in span.branches]
    return slots


def parent_slots(batch: Batch) -> list[int]:
    """The slot of the row before each row. Position 0 has none, and gets its own."""
    slots = []
    for span in batch:
        positions = range(span.start - 1, span.start + len(span.tokens))
        *parents, root = (_slot(span.pages, max(position, 0)) for position in positions)
        slots += parents
        slots += [(root, *branch.slots)[-2] for branch in span.branches]
    return slots


def _slot(pages: Sequence[int], position: int) -> int:
    return pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
