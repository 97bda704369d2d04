"""A batch's metadata as the kernels read it: one array of int32.

It starts with a header for each of attention's two lists of work items. Then come the fields, each
with an entry for every row, padding included. Page tables are found through the items. So a
kernel's arguments depend on the padded row count alone, and one graph serves any mix of sequences.

The array is built with numpy. Only draft rows are visited one by one.
"""

from array import array
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.batch import PAGE_SIZE, Batch, Span

# Split-KV attention: position `p` belongs to split `p // RUN % SPLITS`.
SPLITS = 16
RUN = 256
BLOCK = 64  # Attention's blocks of keys divide this.
TILE_ROWS = 64  # At most, in an item.
ALL_SPLITS = -1
# A tile with at most this share of the batch's work is not split: other tiles fill the GPU.
UNSPLIT_SHARE = 1 / 128
_ROWS_PER_PROGRAM = 16  # An item with more rows is large: several programs share its queries.

# The offsets of the lists' headers. A header holds the list's offset, its length, and how many of
# its first items are large. SHARED covers the KV that a span's rows read together: for draft rows,
# the whole blocks of their prefix. PATHS covers the rest, for each path from a root to a leaf.
SHARED, PATHS = 0, 3
_HEADER = 6

Integers = NDArray[np.integer[Any]]


class Field(IntEnum):
    TOKEN = 0
    POSITION = 1
    END = 2  # One past the position. Zero marks a row of padding.
    SHARED_END = 3  # Where the SHARED list's part of the row's KV ends.
    SLOT = 4
    WINDOW_SLOT = 5  # For the layers with a window.
    ORDER = 6  # Row numbers, permuted so that each path's rows are adjacent.
    PARTIAL = 7  # Where the partial results of the row's splits go. Negative if it is not split.
    ROPE = 8  # The row's entry in the rope table.
    # For bidirectional layers: END and SHARED_END, moved to the end of the row's range, if any.
    RANGE_END = 9
    SHARED_RANGE_END = 10


class Item(NamedTuple):
    """Rows of one span, adjacent in ORDER, attend to one split's positions in [begin, stop)."""

    first_row: int
    rows: int
    split: int  # Or ALL_SPLITS: then one program takes them in turn, and merges them in registers.
    begin: int
    stop: int
    chain_end: int  # Positions before this are in the pages, and the others in the path's slots.
    pages_at: int
    window_pages_at: int
    path_at: int


class Rows(NamedTuple):
    metadata: Tensor
    padded: int
    split_rows: int  # At most this many have partial results.
    scans: Tensor | None = None  # For recurrent layers: see `surefoot.backends.cuda.scans`.

    def at(self, field: Field) -> int:
        return _HEADER + field * self.padded


def fields_end(padded: int) -> int:
    return _HEADER + len(Field) * padded


def build_metadata(batch: Batch, padded: int) -> tuple[Integers, int]:
    """The metadata, and how many rows are split."""
    tokens, pages = array("i"), array("i")
    sizes: list[int] = []
    ranges: list[tuple[int, int, int]] = []  # The first row, the count of rows, and the end.
    for span in batch:
        for first, end in span.bidirectional:
            ranges.append((len(tokens) + first - span.start, end - first, end))
        sizes += span.start, len(span.tokens), len(span.branches), span.rope_shift, len(pages)
        pages.extend(span.pages)
        sizes.append(len(pages) if span.window_pages else sizes[-1])
        if span.window_pages:
            pages.extend(span.window_pages)
        tokens.extend(span.tokens)
        if span.branches:
            tokens.extend([branch.token for branch in span.branches])
    by_span = np.array(array("i", sizes)).reshape(-1, 6).T
    (starts, chained, drafts, shifts), tables = by_span[:4], by_span[4:]  # Both tables' offsets.
    counts, ends = chained + drafts, starts + chained
    first_rows = counts.cumsum() - counts

    head = np.zeros(fields_end(padded), np.int32)
    fields = head[_HEADER:].reshape(len(Field), padded)[:, : len(tokens)]
    rows, spans = np.arange(len(tokens)), np.arange(len(batch)).repeat(counts)
    offsets = rows - first_rows[spans]
    positions, all_pages = starts[spans] + offsets, np.asarray(pages)
    # These are right for the rows of chains. Those of trees are then written over.
    own_pages = all_pages.take(tables[:, spans] + positions // PAGE_SIZE, mode="clip")
    fields[Field.TOKEN], fields[Field.POSITION], fields[Field.ORDER] = tokens, positions, rows
    fields[Field.END] = fields[Field.SHARED_END] = positions + 1
    fields[Field.SLOT : Field.WINDOW_SLOT + 1] = own_pages * PAGE_SIZE + positions % PAGE_SIZE

    pages_at, trees = len(head) + tables.T, _Trees(paths_at=len(head) + len(pages))
    for index in drafts.nonzero()[0].tolist():
        trees.add(batch[index], int(first_rows[index] + chained[index]), pages_at[index].tolist())
    is_draft = offsets >= chained[spans]
    trees.write(fields, is_draft)
    fields[Field.ROPE] = fields[Field.POSITION] - shifts[spans]
    fields[Field.RANGE_END :] = fields[Field.END : Field.SHARED_END + 1]
    for row, count, end in ranges:
        fields[Field.RANGE_END :, row : row + count] = end

    tiles = (offsets % TILE_ROWS == 0).nonzero()[0]
    items, large, split_rows = _shared_items(fields, is_draft, tiles, ends, pages_at, spans[tiles])
    items_at = len(head) + len(pages) + len(trees.paths)
    head[SHARED : SHARED + 3] = items_at, len(items), large
    head[PATHS : PATHS + 2] = items_at + items.size, len(trees.items) // len(Item._fields)
    return np.concatenate([head, all_pages, trees.paths, items.ravel(), trees.items]), split_rows


def _shared_items(
    fields: Integers,
    is_draft: NDArray[np.bool_],
    tiles: Integers,
    ends: Integers,
    pages_at: Integers,
    spans: Integers,
) -> tuple[Integers, int, int]:
    """The items of the tiles that start at these rows, of these spans. Fills in PARTIAL.

    Also returns how many items are large, and how many rows are split.
    """
    heights = np.add.reduceat(np.ones_like(is_draft, np.int32), tiles)
    stops = np.maximum.reduceat(fields[Field.SHARED_RANGE_END], tiles).astype(np.int64)
    work = stops @ ((heights + 3) // 4)  # In blocks of 16 queries, at 4 heads per KV head.
    # Drafts are always split, since PATHS resumes from their partial results.
    is_split = is_draft[tiles + heights - 1] | (stops > max(RUN, work * UNSPLIT_SHARE))
    split_rows = is_split.repeat(heights)
    fields[Field.PARTIAL] = split_rows.cumsum() * split_rows - 1

    # Programs take the items round-robin, so the longest go first.
    is_large = heights > _ROWS_PER_PROGRAM
    order = np.lexsort((-stops, ~is_large))
    counts = np.where(is_split, np.minimum((stops + RUN - 1) // RUN, SPLITS), 1)[order]
    tile = order.repeat(counts)
    splits = np.arange(len(tile)) - (counts.cumsum() - counts).repeat(counts)
    items = np.zeros((len(tile), len(Item._fields)), np.int32)
    items[:, 0], items[:, 1] = tiles[tile], heights[tile]
    items[:, 2], items[:, 4] = np.where(is_split[tile], splits, ALL_SPLITS), stops[tile]
    items[:, 5], items[:, 6:8] = ends[spans[tile]], pages_at[spans[tile]]
    return items, int(np.count_nonzero(is_large[tile])), int(np.count_nonzero(split_rows))


class _Trees:
    """Collects the draft rows of a batch, span after span."""

    def __init__(self, paths_at: int) -> None:
        self.paths = array("i")  # The slots of each path.
        self.items = array("i")
        self._paths_at = paths_at
        self._rows: list[int] = []  # The END, SHARED_END and SLOT of each.
        self._order: list[int] = []

    def add(self, span: Span, first_row: int, tables: list[int]) -> None:
        end = span.start + len(span.tokens)
        shared = end // BLOCK * BLOCK
        for branch in span.branches:
            self._rows += end + len(branch.slots), shared, branch.slots[-1]
        at = first_row
        for rows, slots in tree_paths(span, first_row):
            stop, path_at = end + len(slots), self._paths_at + len(self.paths)
            for run in range(shared // RUN, -(-stop // RUN))[:SPLITS]:
                item = at, len(rows), run % SPLITS, shared, stop, end, *tables, path_at
                self.items.extend(Item(*item))
            self.paths.extend(slots)
            self._order += rows
            at += len(rows)

    def write(self, fields: Integers, is_draft: NDArray[np.bool_]) -> None:
        if self._order:
            ends, shared_ends, slots = np.array(self._rows).reshape(-1, 3).T
            # From POSITION to ORDER.
            fields[1:7, is_draft] = ends - 1, ends, shared_ends, slots, slots, self._order


def tree_paths(span: Span, first_row: int) -> Iterable[tuple[list[int], Sequence[int]]]:
    """Covers a tree with paths. Each has the rows that no other has, and its last row's slots."""
    paths: dict[int, tuple[list[int], Sequence[int]]] = {}  # By the last slot.
    for row, branch in enumerate(span.branches, first_row):
        rows, _ = paths.pop(branch.slots[-2] if len(branch.slots) > 1 else -1, ([], ()))
        paths[branch.slots[-1]] = [*rows, row], branch.slots
    return paths.values()
