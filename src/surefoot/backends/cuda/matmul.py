"""Launches matmuls. Tiles follow the row count, but the order of every sum follows the weight."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from surefoot.backends.cuda.device import Device
from surefoot.backends.cuda.kernels import matmul as kernels
from surefoot.backends.cuda.matrix import Form, Matrix
from surefoot.backends.cuda.rows import Field, Rows
from surefoot.backends.cuda.rowwise import with_rounded_copy

_PROGRAMS = 256  # About what it takes to use all of a large GPU's memory bandwidth.
_SPLIT_COLUMNS = 512  # At least, or a split would end before its loads are under way.
_PREFETCH_BYTES = 8 << 20  # Of weights, asked for while earlier kernels still run.
_SMALL_TILE_ROWS = 16


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int


TILES = (Tile(16, 64, 4), Tile(32, 64, 4), Tile(64, 64, 4), Tile(128, 128, 8))


class Routes(NamedTuple):
    """Makes a matmul one of experts. `kernels.multiply` describes the fields."""

    members: Tensor
    queues: Tensor
    repeats: int


def splits_of(form: Form) -> int:
    """A matrix with few outputs is split along its columns, so that one row can fill the GPU."""
    wanted = _PROGRAMS // cdiv(form.outputs, TILES[0].outputs)
    return int(max(1, min(wanted, form.columns // _SPLIT_COLUMNS, kernels.MAX_SPLITS.value)))


def linear(device: Device, x: Tensor, matrix: Matrix, residual: Tensor | None) -> Tensor:
    """`x` is rounded, and in the matrix's order."""
    form, rows, splits = matrix.form, len(x), splits_of(matrix.form)
    out = device.empty(rows, form.width)
    copy = with_rounded_copy(out, x.dtype) if form.activation else None  # A matmul will follow.
    ends = matrix.bias, residual, out, copy
    tile = _tile(rows, x.dtype)
    grid = cdiv(rows, tile.rows), cdiv(form.outputs, tile.outputs)
    # With enough rows, the tiles fill the GPU by themselves.
    filled = rows > TILES[-1].rows and grid[0] * grid[1] >= 0.9 * device.multiprocessors
    if splits == 1 or filled:
        _multiply(device, grid, tile, x, matrix, ends, rows, splits)
        return out

    stride = grid[1] * tile.outputs
    parts = device.empty(splits, rows, stride)
    _multiply(device, (*grid, splits), tile, x, matrix, (None,) * 4, rows, splits, parts=parts)
    outputs = TILES[0].outputs
    device.launch(
        kernels.fold,
        (cdiv(rows, _SMALL_TILE_ROWS), cdiv(form.outputs, outputs)),
        *(parts, *ends, rows, stride, form.width, splits),
        ACTIVATION=form.activation,
        GATED=form.gated,
        ROWS=_SMALL_TILE_ROWS,
        OUTPUTS=outputs,
    )
    return out


def grouped(device: Device, x: Tensor, first: Matrix, routes: Routes, out: Tensor) -> None:
    """Each expert computes its rows of `out`. How many those are, only the device knows."""
    experts, capacity = routes.queues.shape
    usual = cdiv(len(out), experts)
    tile = _tile(min(2 * usual, capacity - 1), x.dtype)
    grid = cdiv(usual, tile.rows), cdiv(first.form.outputs, tile.outputs), len(routes.members)
    ends = first.bias, None, out, None
    _multiply(device, grid, tile, x, first, ends, capacity - 1, 1, routes=routes)


def look_up(
    device: Device,
    table: Matrix,
    rows: Rows,
    field: Field,
    first: int = 0,
    factor: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    form = table.form
    out = device.empty(rows.padded, form.columns)
    device.launch(
        kernels.look_up,
        (cdiv(len(out), _SMALL_TILE_ROWS), form.blocks),
        *(rows.plan, rows.at(field), first, form.outputs, table.packed, table.scales),
        *(float(factor), residual, out, len(out), form.columns, form.blocks),
        **_format(form),
        ROWS=_SMALL_TILE_ROWS,
    )
    return out


def _tile(rows: int, dtype: torch.dtype) -> Tile:
    # Without tensor cores, a large tile's operands would not fit the registers.
    tiles = TILES[:2] if dtype == torch.float32 else TILES
    return next((tile for tile in tiles if rows <= tile.rows), tiles[-1])


def _format(form: Form) -> dict[str, Any]:
    return {"KIND": form.kind, "BLOCK": form.block, "GROUPS": form.groups, "RUN": form.run}


def _multiply(
    device: Device,
    grid: tuple[int, ...],
    tile: Tile,
    x: Tensor,
    matrix: Matrix,
    ends: tuple[Tensor | None, ...],
    rows: int,
    splits: int,
    parts: Tensor | None = None,
    routes: Routes | None = None,
) -> None:
    form, finishes = matrix.form, parts is None
    assert x.shape[1] == form.columns
    line = matrix.packed.shape[-1] * matrix.packed.itemsize
    line += 0 if matrix.scales is None else 2 * form.groups * x.itemsize
    stage = tile.outputs * line + tile.rows * form.block * x.itemsize
    ahead = _PREFETCH_BYTES // (math.prod(grid) * tile.outputs * line) if grid[0] == 1 else 0
    device.launch(
        kernels.multiply,
        grid,
        *(x, matrix.packed, matrix.scales, *ends, parts, *(routes or (None, None, 1))),
        *(rows, form.columns, form.width, form.blocks, splits, ahead),
        **_format(form),
        ACTIVATION=form.activation if finishes else None,
        GATED=form.gated and finishes,
        FOLD=splits > 1 and finishes,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        num_warps=tile.warps,
        num_stages=device.stages(stage, most=5 if tile.rows <= 32 else 4),
    )
