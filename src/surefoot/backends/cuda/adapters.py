"""LoRA adapters. Kernels find them through tables on the device, so one graph serves any mix."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv

from surefoot.backends.cuda.device import Device, pointer_offset
from surefoot.backends.cuda.kernels import adapters as kernels
from surefoot.backends.cuda.matrix import Matrix, arranged
from surefoot.backends.ops import Pass
from surefoot.backends.weights import LowRank
from surefoot.core.batch import Batch

# Graphs have room for this rank, summed over a matrix's fused modules. Beyond it, steps are eager.
GRAPH_RANK = 3 * 128
_SPLIT_COLUMNS = 512
_MOST_SPLITS = 8
_RANK_PROGRAMS = 4
_SPARE_TILES = 32  # Programs for the tiles that are not full, of which each adapter has one.


class Adapter(NamedTuple):
    table: Tensor
    weights: list[Tensor]  # What the table points to.
    rank: int  # The largest.


class Pairs(NamedTuple):
    """Each row has `fan` results, each by one of `matrices`: in turn, or as `which` says."""

    matrices: Sequence[Matrix]
    fan: int
    which: Tensor | None = None
    repeats: int = 1  # How many results read one row of the input.


class Adapters:
    """`surefoot.backends.ops.Backend` describes `allow`, `pack` and `select`."""

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._origin = device.empty(16, dtype=dtype)  # Of the tables' offsets.
        self.allow((), 0)

    def allow(self, matrices: Sequence[Matrix], max_rows: int) -> None:
        self._matrices = matrices  # So that their ids stay their own.
        self._numbers = {id(matrix): number for number, matrix in enumerate(matrices)}
        self._max_rows = max_rows
        self._listed: dict[int, Tensor] = {}  # The numbers of `Pairs.matrices`, by that list's id.
        words = kernels.HEADER.value + max_rows * (1 + kernels.ROWS.value)
        self._selection = self._device.empty(words, dtype=torch.int64)
        self._rank = 0  # The room that the selected adapters need. Zero if there are none.
        self._asked = False

    def pack(self, terms: Iterable[tuple[Matrix, LowRank]]) -> Adapter:
        table = array("q", [0]) * (3 * len(self._numbers))
        weights: list[Tensor] = []
        for matrix, term in terms:
            a, b = (each.to(self._device.torch_device, self._dtype) for each in term)
            padding = -len(a) % kernels.RANKS.value
            a, b = pad(a, (0, 0, 0, padding)), pad(arranged(b, matrix.layout), (0, padding))
            weights += a.contiguous(), b.contiguous()
            offsets = [pointer_offset(self._origin, each) for each in weights[-2:]]
            at = 3 * self._numbers[id(matrix)]
            table[at : at + 3] = array("q", [*offsets, len(a)])
        return Adapter(self._device.upload(table), weights, max(table[2::3]))

    def select(self, runs: Sequence[tuple[Adapter | None, int]]) -> None:
        ranks = [adapter.rank for adapter, _ in runs if adapter]
        self._rank = max(GRAPH_RANK, *ranks) if ranks else 0
        if ranks:
            self._upload(runs)

    def _upload(self, runs: Sequence[tuple[Adapter | None, int]]) -> None:
        start, by_row = self._selection.data_ptr(), array("q")
        by_adapter: dict[int, list[int]] = defaultdict(list)
        for adapter, count in runs:
            offset = (adapter.table.data_ptr() - start) // by_row.itemsize if adapter else 0
            by_adapter[offset] += range(len(by_row), len(by_row) + count)
            by_row.extend([offset] * count)
        tiles, size = array("q"), kernels.ROWS.value
        for rows in by_adapter.values():
            tiles.extend(rows + [-1] * (-len(rows) % size))
        header = array("q", [len(by_row), len(tiles) // size])
        self._device.upload(header + by_row + tiles, self._selection)

    def compile(self, new_pass: Callable[[], Pass], new_eager_pass: Callable[[], Pass]) -> Pass:
        """A second set of graphs has the adapters' kernels, so other steps do not pay for them."""
        self._asked = False
        plain = new_pass()
        if not self._asked:  # It is eager and has not run yet, or it is another model's.
            return plain
        self._upload([(None, self._max_rows)])  # For the passes that precede the capture.
        self._rank = GRAPH_RANK
        try:
            by_rank, eager = {0: plain, GRAPH_RANK: new_pass()}, new_eager_pass()
        finally:
            self._rank = 0

        def run(batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
            return by_rank.get(self._rank, eager)(batch, last_tokens)

        return run

    def add_to(self, matrix: Matrix) -> bool:
        """Whether its product needs an `addend` now."""
        allowed = id(matrix) in self._numbers
        self._asked |= allowed
        return allowed and self._rank > 0

    def addend(self, x: Tensor, matrix: Matrix, pairs: Pairs | None = None) -> Tensor:
        """What the rows' adapters add to the matrix's sums. `x` is in the matmul's precision."""
        device, columns = self._device, x.shape[1]
        numbers, (matrices, fan, which, repeats) = None, pairs or Pairs((), 1)
        rows = items = len(x) * repeats
        if pairs:
            if id(matrices) not in self._listed:  # In the pass that precedes any capture.
                listed = array("i", [self._numbers[id(each)] for each in matrices])
                self._listed[id(matrices)] = device.upload(listed)
            numbers, splits = self._listed[id(matrices)], 1
        else:
            items = min(rows, cdiv(rows, kernels.ROWS.value) + _SPARE_TILES)
            splits = max(1, min(columns // _SPLIT_COLUMNS, _MOST_SPLITS))
        panels = cdiv(matrix.layout.outputs, kernels.COLUMNS.value)
        inner = device.empty(rows, splits, self._rank)
        addend = device.empty(rows, panels * kernels.COLUMNS.value)
        terms = self._origin, self._selection, self._numbers[id(matrix)], numbers, which, fan, rows
        device.launch(
            kernels.shrink,
            (items, _RANK_PROGRAMS, splits),
            *(*terms, x, repeats, columns, inner, self._rank),
            BY_PAIR=bool(pairs),
        )
        device.launch(
            kernels.expand,
            (items, panels),
            *(*terms, inner, splits, self._rank, addend),
            BY_PAIR=bool(pairs),
        )
        return addend
