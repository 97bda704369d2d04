"""A batch as the kernels read it: one array of int32, the plan.

It starts with the place and length of two lists of items. Then come the fields, each with an entry
for every row, padding included. All else is found through the items. So a kernel's arguments depend
on the padded row count alone, and a graph serves any mix of sequences and lengths.
"""

from array import array
from collections.abc import Sequence
from enum import IntEnum
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from surefoot.core.batch import PAGE_SIZE, Batch, Span, pages_for

LANES = 16
RUN = 256
BLOCK = 64  # Attention's blocks divide this.
_TILE_ROWS = 64

# Where the lists are named. The first has what rows read together: for draft rows, the whole blocks
# of their chain. In the second, each line of descent goes on alone, through its own blocks.
TOGETHER, ALONE = 0, 2
_HEADER = 4


class Field(IntEnum):
    TOKEN = 0
    POSITION = 1
    END = 2  # One past the position, or zero for padding: a plan of zeros is all padding.
    SHARED_END = 3  # How far the first list takes the row.
    SLOT = 4
    ORDER = 5  # The rows again, with those of each line of descent side by side.


class Item(NamedTuple):
    """Neighbours in ORDER, of one span, attend to one lane's positions from `begin` to `stop`."""

    first_row: int
    rows: int
    lane: int
    begin: int
    stop: int
    chain_end: int  # Positions before this are in the pages, and the others in the path's slots.
    pages_at: int
    path_at: int


class Rows(NamedTuple):
    plan: Tensor
    padded: int

    def at(self, field: Field) -> int:
        return _HEADER + field * self.padded


def lay_out(batch: Batch, padded: int) -> "array[int]":
    plan = array("i", bytes(4 * (_HEADER + len(Field) * padded)))
    fields: list[list[int]] = [[] for _ in Field]
    lists: dict[int, list[Item]] = {TOGETHER: [], ALONE: []}
    for span in batch:
        _add_span(span, plan, fields, lists)
    for field, entries in zip(Field, fields, strict=True):
        assert len(entries) <= padded
        at = _HEADER + field * padded
        plan[at : at + len(entries)] = array("i", entries)
    for name, items in lists.items():
        plan[name], plan[name + 1] = len(plan), len(items)
        plan.extend(chain.from_iterable(items))
    return plan


def _add_span(
    span: Span, plan: "array[int]", fields: list[list[int]], lists: dict[int, list[Item]]
) -> None:
    tokens, positions, ends, shared_ends, slots, order = fields
    first, end, pages_at = len(tokens), span.start + len(span.tokens), len(plan)
    plan.extend(span.pages[: pages_for(end)])

    chained = range(span.start, end)
    tokens += span.tokens
    order += range(first, len(tokens))
    positions += chained
    ends += range(span.start + 1, end + 1)
    shared_ends += range(span.start + 1, end + 1)
    slots += [span.pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in chained]

    shared = end // BLOCK * BLOCK
    lines: dict[int, tuple[list[int], Sequence[int]]] = {}  # Rows and path, by the last slot.
    for branch in span.branches:
        stop = end + len(branch.slots)
        line, _ = lines.pop(branch.slots[-2] if len(branch.slots) > 1 else -1, ([], ()))
        lines[branch.slots[-1]] = [*line, len(tokens)], branch.slots
        tokens.append(branch.token)
        positions.append(stop - 1)
        ends.append(stop)
        shared_ends.append(shared)
        slots.append(branch.slots[-1])

    for line, path in lines.values():
        stop = end + len(path)
        for run in range(shared // RUN, -(-stop // RUN))[:LANES]:
            item = Item(len(order), len(line), run % LANES, shared, stop, end, pages_at, len(plan))
            lists[ALONE].append(item)
        order += line
        plan.extend(path)

    for row in range(first, len(tokens), _TILE_ROWS):
        tile = shared_ends[row : row + _TILE_ROWS]
        stop = max(tile)
        for lane in range(min(-(-stop // RUN), LANES)):
            lists[TOGETHER].append(Item(row, len(tile), lane, 0, stop, end, pages_at, 0))
