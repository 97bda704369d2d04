"""Launches attention, and copies within the KV."""

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor
from triton import cdiv, next_power_of_2

from surefoot.backends.cuda.device import Device, pointer_offset
from surefoot.backends.cuda.kernels import attention as kernels
from surefoot.backends.cuda.metadata import BLOCK, PATHS, SHARED, SPLITS, Field, Rows
from surefoot.backends.cuda.rowwise import with_rounded_copy
from surefoot.backends.ops import Attention

_TILE = 2048  # Values per program, in the kernels that treat each head by itself.
_BLOCK_BYTES = 16 << 10  # At most, for a block of keys.
_NO_WINDOW = 2**30


def attend(device: Device, qkv: Tensor, rows: Rows, cache: Tensor, layer: Attention) -> Tensor:
    count, heads, kv_heads, shape = rows.padded, layer.heads, layer.kv_heads, _head_shape(cache)
    dims, rope, windowed = shape["DIMS"], layer.rope, bool(layer.window)
    stored_heads = 0 if layer.borrows else kv_heads

    queries = device.empty(count, heads, layer.head_dim, dtype=cache.dtype)
    units = max(1, _TILE // dims)
    device.launch(
        kernels.rope_and_cache,
        [cdiv(count * (heads + stored_heads), units)],
        *(qkv, rows.metadata, rows.at(Field.END)),
        rows.at(Field.WINDOW_SLOT if windowed else Field.SLOT),
        *(rope, 0 if rope is None else len(rope), layer.q_norm, layer.k_norm),
        *(float(layer.norm_eps), queries, cache, count, heads, stored_heads),
        **shape,
        HALF=0 if rope is None else rope.shape[-1],
        UNITS=units,
        num_warps=8,
    )

    splits = rows.split_rows, heads, SPLITS
    partials = device.empty(*splits, layer.head_dim), device.empty(*splits), device.empty(*splits)
    out = device.empty(count, heads * layer.head_dim)
    results = layer.sinks, out, with_rounded_copy(out, cache.dtype)
    line = dims * cache.itemsize
    block = max(16, min(BLOCK, _BLOCK_BYTES // line))
    # float32 uses no tensor cores, and the sums of 64 larger heads would not fit the registers.
    queries_per_tile = 64 if cache.itemsize == 2 and dims <= 256 else 16
    # Page ids are loaded ahead of keys, and keys ahead of their use: two stages per block ahead.
    ahead = max(1, device.stages(2 * block * line, most=3, other_bytes=queries_per_tile * line) - 1)
    for items, limits in ((SHARED, Field.SHARED_END), (PATHS, Field.END)):
        device.launch(
            kernels.paged_attention,
            [min(count * SPLITS * kv_heads, 2 * device.multiprocessors)],
            *(queries, cache, rows.metadata, items, rows.at(Field.ORDER)),
            *(rows.at(Field.POSITION), rows.at(limits), rows.at(Field.PARTIAL)),
            *(*partials, *results),
            *(layer.scale * math.log2(math.e), min(layer.window or _NO_WINDOW, _NO_WINDOW)),
            *(int(windowed), layer.skip, heads // kv_heads, kv_heads),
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
        *(
            *partials,
            rows.metadata,
            rows.at(Field.END),
            rows.at(Field.PARTIAL),
            *results,
            count,
            heads,
        ),
        **shape,
        UNITS=units,
        num_warps=8,
    )
    return out


def copy_slots(
    device: Device, caches: Sequence[Tensor], sources: Sequence[int], targets: Sequence[int]
) -> None:
    """No source is also a target. One launch serves all caches whose pages have one shape."""
    alike = defaultdict(list)
    for cache in caches:
        alike[cache.shape[1:]].append(cache)
    for group in alike.values():
        first, shape = group[0], _head_shape(group[0])
        offsets = (pointer_offset(first, cache) for cache in group)
        device.launch(
            kernels.copy_slots,
            (len(sources), len(group)),
            *(first, device.upload(array("q", [*sources, *targets, *offsets])), first.shape[2]),
            **shape,
            UNITS=max(1, _TILE // shape["DIMS"]),
        )


def _head_shape(cache: Tensor) -> dict[str, int]:
    return {"HEAD_DIM": cache.shape[-1], "DIMS": max(32, next_power_of_2(cache.shape[-1]))}
