"""Launches the row-wise kernels, and casts activations to a matmul's precision."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from surefoot.backends.cuda.device import Device
from surefoot.backends.cuda.kernels import rowwise as kernels

_TILE = 2048  # Values per program.


def launch_tiles(
    device: Device,
    kernel: Any,
    shape: tuple[int, ...],
    *arguments: Any,
    whole_rows: bool = False,
    **constants: Any,
) -> None:
    """The tile depends on the width alone, so a row's sums have one order."""
    rows, width = shape
    columns = next_power_of_2(width if whole_rows else min(width, _TILE))
    height = max(1, _TILE // columns)
    grid = cdiv(rows, height), cdiv(width, columns)
    tile = {"ROWS": height, "COLUMNS": columns, "num_warps": 8}
    device.launch(kernel, grid, *arguments, rows, width, **tile, **constants)


def with_rounded_copy(out: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Give an activation a copy in a matmul's precision, for the kernel that writes it to fill.

    That saves the matmul a launch. The copy is an attribute of `out`, so no view inherits it.
    """
    if dtype == out.dtype:
        return None
    copy = vars(out)["rounded"] = torch.empty_like(out, dtype=dtype)
    return copy


def rounded(
    device: Device,
    x: Tensor,
    dtype: torch.dtype,
    *,
    picks: Tensor | None = None,
    repeats: int = 1,
    orders: Tensor | None = None,
    which: Tensor | None = None,
) -> Tensor:
    """`x` as a matmul reads it. `kernels.gather` describes the options."""
    if picks is None and orders is None and repeats == 1:
        ready: Tensor = vars(x).get("rounded", x)
        if ready.dtype == dtype and ready.is_contiguous():
            return ready
    rows = len(x) * repeats if picks is None else len(picks)
    out = device.empty(rows, (x if orders is None else orders).shape[-1], dtype=dtype)
    launch_tiles(
        device, kernels.gather, out.shape, x, x.stride(0), picks, repeats, orders, which, out
    )
    return out
