"""LoRA's two thin matmuls, for rows of different adapters.

`selection` is int64. It holds the numbers of rows and of tiles, then each row's adapter, and then
the tiles: ROWS rows of one adapter each, filled up with -1. An adapter is the offset of its table
from `selection`, or zero for none. For each matrix, a table holds the offsets of A and of B from
`weights`, and their rank, which is a multiple of RANKS. Results have `count` rows, whatever is
selected.
"""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels import overlap

ROWS = tl.constexpr(16)
RANKS = tl.constexpr(16)
COLUMNS = tl.constexpr(128)
HEADER = tl.constexpr(2)


@triton.jit
def _items(selection, fan, count, BY_PAIR: tl.constexpr):
    return tl.minimum(tl.load(selection) * fan, count) if BY_PAIR else tl.load(selection + 1)


@triton.jit
def _item(item, selection, number, numbers, which, fan, BY_PAIR: tl.constexpr):
    """Its rows of the result, and the offsets and the rank of its term.

    An item is a tile, for the matrix `number`. If BY_PAIR, each row has `fan` results, as for its
    experts or its heads, and an item is one of those. Its matrix is then one of `numbers`.
    """
    if BY_PAIR:
        rows = tl.where(tl.arange(0, ROWS) == 0, item, -1).to(tl.int64)
        adapter = tl.load(selection + HEADER + item // fan)
        number = tl.load(numbers + (item % fan if which is None else tl.load(which + item)))
    else:
        tile = selection + HEADER + tl.load(selection) + item * ROWS
        rows = tl.load(tile + tl.arange(0, ROWS))
        adapter = tl.load(selection + HEADER + tl.load(tile))
    term, exists = selection + adapter + 3 * number, adapter != 0
    a, b = tl.load(term, exists, 0), tl.load(term + 1, exists, 0)
    rank = tl.load(term + 2, exists, 0).to(tl.int32)
    return rows, tl.multiple_of(a, 16), tl.multiple_of(b, 16), tl.multiple_of(rank, 16)


@triton.jit(do_not_specialize=["number", "fan", "count", "repeats"])
def shrink(
    weights,
    selection,
    number,
    numbers,
    which,
    fan,
    count,
    x,
    repeats,
    columns,
    inner,
    most_rank,
    BY_PAIR: tl.constexpr,
):
    """`inner[row, split]` gets `x[row // repeats] @ A.T`, over one split of the columns.

    The grid's axes are items, ranks and splits.
    """
    overlap.begin()
    split, splits, blocks = tl.program_id(2), tl.num_programs(2), tl.cdiv(columns, COLUMNS)
    for item in range(tl.program_id(0), _items(selection, fan, count, BY_PAIR), tl.num_programs(0)):
        rows, a, _, rank = _item(item, selection, number, numbers, which, fan, BY_PAIR)
        valid = ((rows >= 0) & (rows < count))[:, None]
        for first in range(tl.program_id(1) * RANKS, rank, tl.num_programs(1) * RANKS):
            ranks = first + tl.arange(0, RANKS)
            sums = tl.full((ROWS, RANKS), 0, tl.float32)
            for block in range(split * blocks // splits, (split + 1) * blocks // splits):
                column = tl.arange(0, COLUMNS)[None, :] + block * COLUMNS
                inside = column < columns
                own = tl.load(
                    x + (rows // repeats)[:, None] * columns + column, valid & inside, 0.0
                )
                thin = tl.load(weights + a + ranks[:, None] * columns + column, inside, 0.0)
                sums = tl.dot(own, thin.T, sums, input_precision="ieee")
            at = (rows * splits + split)[:, None] * most_rank + ranks[None, :]
            tl.store(inner + at, sums, valid)


@triton.jit(do_not_specialize=["number", "fan", "count", "splits"])
def expand(
    weights,
    selection,
    number,
    numbers,
    which,
    fan,
    count,
    inner,
    splits,
    most_rank,
    addend,
    BY_PAIR: tl.constexpr,
):
    """`addend[row]` gets the sum of `inner[row]` over its splits, times `B.T`.

    A row without a term gets -0, which changes no bit of any number. The grid's axes are items and
    outputs.
    """
    overlap.begin()
    output = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    for item in range(tl.program_id(0), _items(selection, fan, count, BY_PAIR), tl.num_programs(0)):
        rows, _, b, rank = _item(item, selection, number, numbers, which, fan, BY_PAIR)
        valid = ((rows >= 0) & (rows < count))[:, None]
        sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for first in range(0, rank, RANKS):
            ranks = (first + tl.arange(0, RANKS))[None, :]
            own = tl.full((ROWS, RANKS), 0, tl.float32)
            for split in range(splits):
                at = (rows * splits + split)[:, None] * most_rank + ranks
                own += tl.load(inner + at, valid, 0.0)
            thin = tl.load(weights + b + output[:, None] * rank + ranks)
            sums = tl.dot(own.to(thin.dtype), thin.T, sums, input_precision="ieee")
        # By its bits, since Triton makes +0 of the literal.
        minus_zero = tl.full((ROWS, COLUMNS), -(2**31), tl.int32).to(tl.float32, bitcast=True)
        results = addend + rows[:, None] * (tl.num_programs(1) * COLUMNS) + output[None, :]
        tl.store(results, tl.where(rank > 0, sums, minus_zero), valid)
