"""Launches matmuls. The tile depends on the rows, but the order of sums only on the weight."""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from surefoot.backends.cuda.device import Device
from surefoot.backends.cuda.kernels import matmul as kernels
from surefoot.backends.cuda.matrix import Layout, Matrix
from surefoot.backends.cuda.metadata import Field, Rows
from surefoot.backends.cuda.rowwise import with_rounded_copy
from surefoot.backends.ops import MOST_LEAVES

_PROGRAMS = 256  # About what it takes to use all of a large GPU's memory bandwidth.
_SPLIT_COLUMNS = 512  # At least, or a split would end before its loads are under way.
_PREFETCH_BYTES = 8 << 20  # Of weights, prefetched while earlier kernels still run.
_SMALL_TILE_ROWS = 16


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int


TILES = (Tile(16, 64, 4), Tile(32, 64, 4), Tile(64, 64, 4), Tile(128, 128, 8))


class Queues(NamedTuple):
    """The rows of each expert. `kernels.matmul` describes the fields."""

    expert_table: Tensor
    expert_rows: Tensor
    repeats: int


def split_starts(matrix: Matrix) -> tuple[int, ...]:
    """Split-K: a sum is cut so that one row of few outputs fills the GPU. Gives the first blocks.

    Each rank's part of a matrix is cut as the whole would be.
    """
    layout, (leaves, whole_outputs) = matrix.layout, matrix.sums
    if leaves:
        return 0, *(end // layout.block for end in accumulate(leaves[:-1]))
    wanted = _PROGRAMS // cdiv(whole_outputs, TILES[0].outputs)
    most = max(1, min(wanted, layout.columns // _SPLIT_COLUMNS, MOST_LEAVES))
    splits = 1 << most.bit_length() - 1
    return tuple(split * layout.blocks // splits for split in range(splits))


def linear(
    device: Device, x: Tensor, matrix: Matrix, residual: Tensor | None, addend: Tensor | None = None
) -> Tensor:
    """`x` is in the matmul's precision, with its columns in the matrix's order."""
    layout, rows, starts = matrix.layout, len(x), split_starts(matrix)
    out, splits = device.empty(rows, layout.width), len(starts)
    copy = with_rounded_copy(out, x.dtype) if layout.activation else None  # A matmul will follow.
    epilogue = addend, matrix.bias, residual, out, copy
    tile, outputs = _tile(rows, x.dtype), TILES[0].outputs
    grid = cdiv(rows, tile.rows), cdiv(layout.outputs, tile.outputs)
    # With enough outputs or rows, the tiles fill the GPU by themselves.
    filled = 2 * cdiv(layout.outputs, outputs) > _PROGRAMS
    filled |= rows > TILES[-1].rows and grid[0] * grid[1] >= 0.9 * device.multiprocessors
    if splits == 1 or filled:
        _launch(device, grid, tile, x, matrix, epilogue, rows, starts)
        return out

    stride = grid[1] * tile.outputs
    partials = device.empty(splits, rows, stride)
    _launch(device, (*grid, splits), tile, x, matrix, (None,) * 5, rows, starts, partials=partials)
    device.launch(
        kernels.sum_splits,
        (cdiv(rows, _SMALL_TILE_ROWS), cdiv(layout.outputs, outputs)),
        *(partials, *epilogue, rows, stride, layout.width),
        SPLITS=splits,
        ACTIVATION=layout.activation,
        GATED=layout.gated,
        ROWS=_SMALL_TILE_ROWS,
        OUTPUTS=outputs,
    )
    return out


def grouped(
    device: Device, x: Tensor, first: Matrix, queues: Queues, out: Tensor, addend: Tensor | None
) -> None:
    """Each expert computes its rows of `out`. How many those are, only the device knows."""
    experts, capacity = queues.expert_rows.shape
    mean_rows = cdiv(len(out), experts)
    tile = _tile(min(2 * mean_rows, capacity - 1), x.dtype)
    grid = (
        cdiv(mean_rows, tile.rows),
        cdiv(first.layout.outputs, tile.outputs),
        len(queues.expert_table),
    )
    epilogue = addend, first.bias, None, out, None
    _launch(device, grid, tile, x, first, epilogue, capacity - 1, (0,), queues=queues)


def embedding(
    device: Device,
    table: Matrix,
    rows: Rows,
    field: Field,
    first: int = 0,
    factor: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    layout = table.layout
    out = device.empty(rows.padded, layout.columns)
    device.launch(
        kernels.embedding,
        (cdiv(len(out), _SMALL_TILE_ROWS), layout.blocks),
        *(rows.metadata, rows.at(field), first, layout.outputs, table.packed, table.scales),
        *(
            table.output_scales,
            float(factor),
            residual,
            out,
            len(out),
            layout.columns,
            layout.blocks,
        ),
        **_format(layout),
        ROWS=_SMALL_TILE_ROWS,
    )
    return out


def _tile(rows: int, dtype: torch.dtype) -> Tile:
    # Without tensor cores, a large tile's operands would not fit the registers.
    tiles = TILES[:2] if dtype == torch.float32 else TILES
    return next((tile for tile in tiles if rows <= tile.rows), tiles[-1])


def _format(layout: Layout) -> dict[str, Any]:
    return {"KIND": layout.kind, "BLOCK": layout.block, "GROUPS": layout.groups, "RUN": layout.run}


def _launch(
    device: Device,
    grid: tuple[int, ...],
    tile: Tile,
    x: Tensor,
    matrix: Matrix,
    epilogue: tuple[Tensor | None, ...],
    rows: int,
    starts: tuple[int, ...],
    partials: Tensor | None = None,
    queues: Queues | None = None,
) -> None:
    layout, finishes = matrix.layout, partials is None
    assert x.shape[1] == layout.columns
    line = matrix.packed.shape[-1] * matrix.packed.itemsize
    line += 0 if matrix.scales is None else matrix.scales.shape[-1] * matrix.scales.itemsize
    stage = tile.outputs * line + tile.rows * layout.block * x.itemsize
    prefetch_blocks = (
        _PREFETCH_BYTES // (math.prod(grid) * tile.outputs * line) if grid[0] == 1 else 0
    )
    device.launch(
        kernels.matmul,
        grid,
        *(x, matrix.packed, matrix.scales, matrix.output_scales, *epilogue, partials),
        *(queues or (None, None, 1)),
        *(rows, layout.columns, layout.width, layout.blocks, prefetch_blocks),
        **_format(layout),
        ACTIVATION=layout.activation if finishes else None,
        GATED=layout.gated and finishes,
        STARTS=starts,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        num_warps=tile.warps,
        num_stages=device.stages(stage, most=5 if tile.rows <= 32 else 4),
    )
