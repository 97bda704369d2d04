"""Reads, writes and copies the KV. A line is one head's key, value or scales in one slot.

Keys and values are each [pages, kv_heads, PAGE, size]. An 8-bit KV holds int8, or e4m3 as uint8,
and a word of scales for each line: the key's bfloat16 in its low half, and the value's in the high.
e4m3 is converted by integer arithmetic, since Ampere has no instructions for it.
"""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels import overlap
from surefoot.core.batch import PAGE_SIZE

PAGE = tl.constexpr(PAGE_SIZE)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # A sum with this has no fraction.
_NAN_SCALE = tl.constexpr(0x7FC0)


@triton.jit
def line_of(slot, head, kv_heads):
    return ((slot // PAGE).to(tl.int64) * kv_heads + head) * PAGE + slot % PAGE


@triton.jit
def load_heads(starts, dim, wanted, SIZE: tl.constexpr):
    return tl.load(starts[:, None] + dim, wanted[:, None] & (dim < SIZE), 0)


@triton.jit
def load_scales(scales, line, wanted):
    """Those of the keys, and those of the values."""
    both = tl.load(scales + line, wanted, 0)[:, None]
    return (both << 16).to(tl.float32, bitcast=True), (both & -65536).to(tl.float32, bitcast=True)


@triton.jit
def from_bytes(stored, scale, dtype: tl.constexpr):
    if stored.dtype == tl.uint8:
        # As a float16, an e4m3 number has 1/256 of its value.
        bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        stored, scale = bits.to(tl.int16).to(tl.float16, bitcast=True), scale * 256
    return (stored.to(tl.float32) * scale).to(dtype)


@triton.jit
def _to_bytes(x, dtype: tl.constexpr):
    """Also returns the bits of each head's scale. `Backend.kv_cache` describes the rounding."""
    largest = tl.maximum(tl.max(tl.abs(x), 1), 1e-30)[:, None]
    scale = tl.div_rn(largest, 448.0 if dtype == tl.uint8 else 127.0).to(tl.int32, bitcast=True)
    scale = (scale + 0x7FFF + (scale >> 16 & 1)) >> 16
    steps = tl.div_rn(x, (scale << 16).to(tl.float32, bitcast=True))
    if dtype == tl.uint8:
        bits = tl.abs(steps).to(tl.int32, bitcast=True)
        code = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
        steps = tl.where(bits < 121 << 23, 0, tl.where(steps < 0, code | 0x80, code))
    else:
        steps = steps + _ROUNDER - _ROUNDER
    return steps.to(dtype), scale


@triton.jit
def _is_finite(x, dtype: tl.constexpr):
    return tl.min((tl.abs(x.to(dtype).to(tl.float32)) < float("inf")).to(tl.int32), 1)[:, None] != 0


@triton.jit
def as_stored(key, value, dtype: tl.constexpr, stored: tl.constexpr):
    """A key, a value and their word of scales, for a KV that is read as `dtype`.

    A weight of zero would not hide a NaN. So a value that is not finite is stored as zeros, and its
    key as NaN, which reaches just those rows that see the slot.
    """
    if stored == dtype:
        finite = _is_finite(value, dtype)
        key, value = tl.where(finite, key, float("nan")), tl.where(finite, value, 0.0)
        key, value, scales = key.to(dtype), value.to(dtype), 0
    else:
        finite = _is_finite(key, dtype) & _is_finite(value * 1.01, dtype)  # A scale may round up.
        key, key_scale = _to_bytes(key, stored)
        value, value_scale = _to_bytes(tl.where(finite, value, 0.0), stored)
        scales = tl.where(finite, key_scale, _NAN_SCALE) | value_scale << 16
    return key, value, scales


@triton.jit(do_not_specialize=["kv_heads"])
def copy_slots(
    cache, indices, kv_heads, SIZE: tl.constexpr, UNITS: tl.constexpr, DIMS: tl.constexpr
):
    """`indices` holds the sources, the targets, and each tensor's offset from `cache`."""
    overlap.begin()
    copy, copies = tl.program_id(0), tl.num_programs(0)
    source, target = tl.load(indices + copy), tl.load(indices + copies + copy)
    cache += tl.multiple_of(tl.load(indices + 2 * copies + tl.program_id(1)), 16)
    dim = tl.arange(0, DIMS)[None, :]
    for start in range(0, kv_heads, UNITS):
        head = (start + tl.arange(0, UNITS))[:, None]
        mask = (head < kv_heads) & (dim < SIZE)
        held = tl.load(cache + line_of(source, head, kv_heads) * SIZE + dim, mask)
        tl.store(cache + line_of(target, head, kv_heads) * SIZE + dim, held, mask)
