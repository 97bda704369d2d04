"""Launches attention, and copies within the KV."""

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from surefoot.backends.cuda.device import Device, pointer_offset
from surefoot.backends.cuda.kernels import attention as kernels
from surefoot.backends.cuda.kernels import kv_cache
from surefoot.backends.cuda.metadata import BLOCK, PATHS, SHARED, SPLITS, Field, Rows
from surefoot.backends.cuda.rowwise import with_rounded_copy
from surefoot.backends.ops import Attention
from surefoot.core.batch import PAGE_SIZE
from surefoot.core.config import KVFormat

_TILE = 2048  # Values per program, in the kernels that treat each head by itself.
_BLOCK_BYTES = 16 << 10  # At most, for a block of keys.
_NO_WINDOW = 2**30
_BYTES = {"fp8": torch.uint8, "int8": torch.int8}


class KVCache(NamedTuple):
    """One layer's. `kernels.kv_cache` describes the tensors."""

    keys: Tensor
    values: Tensor
    scales: Tensor | None

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]


def new_cache(
    device: Device, dtype: torch.dtype, kv_format: KVFormat | None, pages: int, *shape: int
) -> KVCache:
    kv_heads, head_dim, latent_dim = shape
    lines, stored = (pages, kv_heads, PAGE_SIZE), _BYTES[kv_format] if kv_format else dtype
    return KVCache(
        device.empty(*lines, head_dim, dtype=stored),
        device.empty(*lines, latent_dim or head_dim, dtype=stored),
        device.empty(*lines, 1, dtype=torch.int32) if kv_format else None,
    )


def attend(
    device: Device, dtype: torch.dtype, qkv: Tensor, rows: Rows, cache: KVCache, layer: Attention
) -> Tensor:
    count, heads, kv_heads = rows.padded, layer.heads, layer.kv_heads
    rope, windowed, stored_heads = layer.rope, bool(layer.window), 0 if layer.borrows else kv_heads
    dims = _padded(layer.value_dim)
    values = {"VALUE_DIM": layer.value_dim, "VALUE_DIMS": dims}
    shape = {"HEAD_DIM": layer.head_dim, "DIMS": _padded(layer.head_dim), **values}
    shape["LATENT_DIM"] = layer.latent_dim

    queries = device.empty(count, heads, layer.head_dim + layer.latent_dim, dtype=dtype)
    units = max(1, _TILE // dims)
    device.launch(
        kernels.rope_and_cache,
        [cdiv(count * (heads + stored_heads), units)],
        *(qkv, rows.metadata, rows.at(Field.END)),
        rows.at(Field.WINDOW_SLOT if windowed else Field.SLOT),
        *(rope, rows.at(Field.ROPE), 0 if rope is None else len(rope), layer.q_norm, layer.k_norm),
        *(float(layer.norm_eps), queries, *cache, count, heads, stored_heads),
        **shape,
        HALF=0 if rope is None else rope.shape[-1],
        UNITS=units,
        num_warps=8,
    )

    splits = rows.split_rows, heads, SPLITS
    partials = device.empty(*splits, layer.value_dim), device.empty(*splits), device.empty(*splits)
    out = device.empty(count, heads * layer.value_dim)
    results = layer.sinks, out, with_rounded_copy(out, dtype)
    line = dims * dtype.itemsize
    block = max(16, min(BLOCK, _BLOCK_BYTES // line))
    # float32 uses no tensor cores, and the sums of 64 larger heads would not fit the registers.
    queries_per_tile = 64 if dtype.itemsize == 2 and dims <= 256 else 16
    if cache.scales is not None and device.capability < (9, 0):
        queries_per_tile = 16  # In a larger tile, each warp would widen the whole block for itself.
    # Page ids are loaded ahead of keys, and keys ahead of their use: two stages per block ahead.
    ahead = max(1, device.stages(2 * block * line, most=3, other_bytes=queries_per_tile * line) - 1)
    ends, shared_ends = Field.END, Field.SHARED_END
    if layer.bidirectional:
        ends, shared_ends = Field.RANGE_END, Field.SHARED_RANGE_END
    bias = layer.position_bias
    for items, limits in ((SHARED, shared_ends), (PATHS, ends)):
        device.launch(
            kernels.paged_attention,
            [min(count * SPLITS * kv_heads, 2 * device.multiprocessors)],
            *(queries, *cache, rows.metadata, items, rows.at(Field.ORDER)),
            *(rows.at(Field.POSITION), rows.at(limits), rows.at(Field.PARTIAL)),
            *(*partials, *results),
            *(layer.scale * math.log2(math.e), min(layer.window or _NO_WINDOW, _NO_WINDOW)),
            *(int(windowed), layer.skip, heads // kv_heads, kv_heads),
            *(bias, 0 if bias is None else bias.shape[1] // 2),
            **shape,
            PATHS=items == PATHS,
            QUERIES=queries_per_tile,
            BLOCK=block,
            num_warps=4 if dims <= 128 else 8,
            num_stages=1 if items == PATHS else 1 + 2 * ahead,  # A path has a block or two.
        )

    units = max(1, 4 * _TILE // (SPLITS * dims))
    device.launch(
        kernels.merge_splits,
        [cdiv(count * heads, units)],
        *(*partials, rows.metadata, rows.at(ends), rows.at(Field.PARTIAL), *results, count, heads),
        **values,
        UNITS=units,
        num_warps=8,
    )
    return out


def copy_slots(
    device: Device, caches: Sequence[KVCache], sources: Sequence[int], targets: Sequence[int]
) -> None:
    """No source is also a target. One launch serves all tensors whose pages are alike."""
    alike = defaultdict(list)
    for cache in caches:
        for tensor in cache.tensors:
            alike[tensor.shape[1:], tensor.dtype].append(tensor)
    for group in alike.values():
        first, (_, kv_heads, _, size) = group[0], group[0].shape
        offsets = (pointer_offset(first, tensor) for tensor in group)
        device.launch(
            kv_cache.copy_slots,
            (len(sources), len(group)),
            *(first, device.upload(array("q", [*sources, *targets, *offsets])), kv_heads),
            SIZE=size,
            DIMS=_padded(size),
            UNITS=max(1, _TILE // _padded(size)),
        )


def _padded(size: int) -> int:
    return int(max(32, next_power_of_2(size)))
