"""Paged attention for chains and trees.

Positions go to SPLITS splits round-robin, in runs of RUN. A split keeps an online softmax over its
blocks, in the order of their positions, and a row merges its splits in order. So the arithmetic
depends on the positions alone. With few rows, each split gets a program, and `merge_splits` joins
their partial results. With many, one program takes a row's splits in turn, in registers.

A block that is masked for a row leaves its state unchanged, to the bit. That needs finite values,
which `kv_cache.as_stored` ensures.

`surefoot.backends.cuda.metadata` describes the metadata. DIMS and VALUE_DIMS are HEAD_DIM and
VALUE_DIM, padded to powers of two. LATENT_DIM is VALUE_DIM in latent attention, and otherwise zero.
"""

import math

import triton
import triton.language as tl

from surefoot.backends.cuda import metadata as layout
from surefoot.backends.cuda.kernels import overlap
from surefoot.backends.cuda.kernels.kv_cache import (
    PAGE,
    as_stored,
    from_bytes,
    line_of,
    load_heads,
    load_scales,
)
from surefoot.backends.cuda.kernels.rowwise import store_activation

SPLITS = tl.constexpr(layout.SPLITS)
RUN = tl.constexpr(layout.RUN)
_TILE_ROWS = tl.constexpr(layout.TILE_ROWS)
_ALL_SPLITS = tl.constexpr(layout.ALL_SPLITS)
_ITEM = tl.constexpr(len(layout.Item._fields))
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)  # The initial maximum. It is finite, so differences are too.


@triton.jit(
    do_not_specialize=["ends_at", "slots_at", "rope_at", "rope_length", "rows", "heads", "kv_heads"]
)
def rope_and_cache(
    qkv,
    metadata,
    ends_at,
    slots_at,
    rope,
    rope_at,
    rope_length,
    q_norm,
    k_norm,
    eps,
    queries,
    key_cache,
    value_cache,
    scales,
    rows,
    heads,
    kv_heads,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    HALF: tl.constexpr,
    UNITS: tl.constexpr,
    DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
):
    """Norm and rotate, and write the KV. A unit is a row's query head, or its key and value.

    A layer that borrows its KV passes zero for `kv_heads`.
    """
    overlap.begin()
    unit = (tl.program_id(0) * UNITS + tl.arange(0, UNITS))[:, None]
    row, head = unit // (heads + kv_heads), unit % (heads + kv_heads)
    dim = tl.arange(0, DIMS)[None, :]
    position = tl.load(metadata + ends_at + row, row < rows, 0) - 1
    slot = tl.load(metadata + slots_at + row, row < rows, 0)
    mask = (position >= 0) & (dim < HEAD_DIM)
    is_key = head >= heads
    values_at = (heads + kv_heads) * HEAD_DIM
    latents_at = values_at + kv_heads * VALUE_DIM
    qkv += row.to(tl.int64) * (latents_at + heads * LATENT_DIM)
    source = qkv + head * HEAD_DIM

    x = tl.load(source + dim, mask, 0.0)
    factor = tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + eps)[:, None]
    x = _normed(x, factor, dim, is_key, q_norm, k_norm, HEAD_DIM)
    if rope is not None:
        entry = tl.load(metadata + rope_at + row, row < rows, 0)
        rotated = mask & (dim < 2 * HALF) & (entry < rope_length)
        across = tl.where(dim < HALF, dim + HALF, dim - HALF)
        partner = tl.load(source + across, rotated, 0.0)
        partner = _normed(partner, factor, across, is_key, q_norm, k_norm, HEAD_DIM)
        angle = rope + entry.to(tl.int64) * (2 * HALF) + dim % HALF
        cos, sin = tl.load(angle, rotated, 1.0), tl.load(angle + HALF, rotated, 0.0)
        x = x * cos + tl.where(dim < HALF, -partner, partner) * sin

    dtype: tl.constexpr = queries.dtype.element_ty
    query = queries + (row.to(tl.int64) * heads + head) * (HEAD_DIM + LATENT_DIM)
    tl.store(query + dim, x.to(dtype), mask & ~is_key)
    value_dim = tl.arange(0, VALUE_DIMS)[None, :]
    value_mask = (position >= 0) & (value_dim < VALUE_DIM)
    if LATENT_DIM:
        latent = tl.load(qkv + latents_at + head * LATENT_DIM + value_dim, value_mask & ~is_key)
        tl.store(query + HEAD_DIM + value_dim, latent.to(dtype), value_mask & ~is_key)

    head -= heads
    value = tl.load(qkv + values_at + head * VALUE_DIM + value_dim, value_mask & is_key, 0.0)
    key, value, word = as_stored(x, value, dtype, key_cache.dtype.element_ty)
    line = line_of(slot, head, kv_heads)
    tl.store(key_cache + line * HEAD_DIM + dim, key, mask & is_key)
    tl.store(value_cache + line * VALUE_DIM + value_dim, value, value_mask & is_key)
    if scales is not None:
        tl.store(scales + line, word, (position >= 0) & is_key)


@triton.jit
def _normed(x, factor, dim, is_key, q_norm, k_norm, HEAD_DIM: tl.constexpr):
    if q_norm is not None:
        x = tl.where(is_key, x, x * factor * tl.load(q_norm + dim, dim < HEAD_DIM, 0.0))
    if k_norm is not None:
        x = tl.where(is_key, x * factor * tl.load(k_norm + dim, dim < HEAD_DIM, 0.0), x)
    return x


@triton.jit
def _paged_lines(pages, block, end, head, kv_heads, BLOCK: tl.constexpr):
    """A block's lines. It lies in one page or in two, so most of the work is scalar."""
    start, within = block * BLOCK, tl.arange(0, BLOCK)
    line = line_of(tl.load(pages + start // PAGE) * PAGE + start % PAGE, head, kv_heads)
    if BLOCK > PAGE:
        second = tl.load(pages + start // PAGE + 1, start + PAGE < end, 0)
        line = tl.where(within < PAGE, line, line_of(second * PAGE, head, kv_heads))
    return line + within % PAGE


@triton.jit
def _blocks_before(block, split, PER_RUN: tl.constexpr):
    """How many of the blocks before this one belong to the split."""
    within = block % (SPLITS * PER_RUN) - split * PER_RUN
    return block // (SPLITS * PER_RUN) * PER_RUN + tl.minimum(tl.maximum(within, 0), PER_RUN)


@triton.jit
def _merge_softmax(max_score, exp_sum, split_max, split_sum):
    """Merge a split into those before it. Also returns the factors for `_merge_acc`."""
    new_max = tl.maximum(max_score, split_max)
    old = tl.where(new_max == max_score, 1.0, tl.exp2(max_score - new_max))
    new = tl.where(new_max == split_max, 1.0, tl.exp2(split_max - new_max))
    return new_max, tl.fma(exp_sum, old, split_sum * new), old[:, None], new[:, None]


@triton.jit
def _merge_acc(acc, old, split_acc, new):
    return tl.fma(acc, old, split_acc * new)


@triton.jit
def _with_sink(exp_sum, max_score, sinks, head, valid):
    """A sink far above the scores makes the sum infinite, and the result zero, as it should be."""
    if sinks is not None:
        exp_sum += tl.exp2(tl.load(sinks + head, valid, 0.0) * _LOG2_E - max_score)
    return exp_sum


@triton.jit
def _store_output(out, rounded, unit, dim, acc, exp_sum, valid, SIZE: tl.constexpr):
    value = acc * tl.div_rn(1.0, exp_sum)[:, None]
    store_activation(out, rounded, unit[:, None] * SIZE + dim, value, valid[:, None] & (dim < SIZE))


@triton.jit(
    do_not_specialize=[
        "list_at",
        "order_at",
        "positions_at",
        "limits_at",
        "partials_at",
        "window",
        "windowed",
        "skip",
        "group",
        "kv_heads",
        "reach",
    ]
)
def paged_attention(
    queries,
    key_cache,
    value_cache,
    scales,
    metadata,
    list_at,
    order_at,
    positions_at,
    limits_at,
    partials_at,
    accs,
    max_scores,
    exp_sums,
    sinks,
    out,
    rounded,
    scale,
    window,
    windowed,
    skip,
    group,
    kv_heads,
    position_bias,
    reach,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    PATHS: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
    DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
):
    """Work through one of the metadata's lists of items, whose length the grid need not know.

    There is one shape of tile, so prompts, decodes and drafts all run the same instructions.
    """
    overlap.release()
    items, large = metadata + tl.load(metadata + list_at), tl.load(metadata + list_at + 2)
    # For each KV head, an item is one piece of work, or `group` pieces if it is large.
    pieces = (tl.load(metadata + list_at + 1) + large * (group - 1)) * kv_heads
    # No kernel writes the lists. So idle programs end at once, and make room for later kernels.
    if tl.program_id(0) < tl.maximum(pieces, 1):
        overlap.wait()
    dim = tl.arange(0, DIMS)[None, :]
    # Values are multiplied in two halves. On Ampere, Triton would divide the columns of a wider
    # product among the warps, and the softmax would then need a reduction across warps.
    left = tl.arange(0, VALUE_DIMS // 2)[None, :]
    right = tl.arange(VALUE_DIMS // 2, VALUE_DIMS)[None, :]
    for work in range(tl.program_id(0), pieces, tl.num_programs(0)):
        piece, head = work // kv_heads, work % kv_heads
        is_large = piece < large * group
        item = items + tl.where(is_large, piece // group, piece - large * (group - 1)) * _ITEM
        first_row, count, split = tl.load(item), tl.load(item + 1) * group, tl.load(item + 2)
        begin, stop = tl.load(item + 3), tl.load(item + 4)
        kv = key_cache, value_cache, metadata, item, windowed, head, kv_heads
        first = tl.where(is_large, piece % group * _TILE_ROWS, 0)
        count = tl.where(is_large, tl.minimum(first + _TILE_ROWS, count), count)

        # The rows, and the heads of a group, share each read of the KV.
        for start in range(first, count, QUERIES):
            index = start + tl.arange(0, QUERIES)
            valid, row = index < count, first_row + index // group
            if PATHS:
                row = tl.load(metadata + order_at + row, valid, 0)
            own_head = head * group + index % group
            unit = row.to(tl.int64) * kv_heads * group + own_head
            query_at = queries + unit * (HEAD_DIM + LATENT_DIM)
            query = (load_heads(query_at, dim, valid, HEAD_DIM),)
            if LATENT_DIM:
                query += (load_heads(query_at + HEAD_DIM, left, valid, LATENT_DIM),)
                query += (load_heads(query_at + HEAD_DIM, right, valid, LATENT_DIM),)
            own = tl.load(metadata + positions_at + row, valid, stop)
            oldest = tl.maximum(tl.minimum(skip, own), own - window + 1)
            limit = tl.minimum(tl.load(metadata + limits_at + row, valid, 0), stop)
            low, high = tl.maximum(tl.min(oldest, 0), begin), tl.max(limit, 0)
            tile = query, scale, oldest, limit, low, high, own, own_head * valid, reach
            partial = tl.load(metadata + partials_at + row, valid, 0).to(tl.int64)
            partial = (partial * kv_heads * group + own_head) * SPLITS + split
            acc_at = accs + partial * VALUE_DIM

            if PATHS:
                resumed = valid & (split * RUN < begin)
                state = (
                    tl.load(max_scores + partial, resumed, _NO_SCORE),
                    tl.load(exp_sums + partial, resumed, 0.0),
                    load_heads(acc_at, left, resumed, VALUE_DIM),
                    load_heads(acc_at, right, resumed, VALUE_DIM),
                )
                state = _scan_split(
                    state, tile, kv, split, scales, position_bias, HEAD_DIM, VALUE_DIM, PATHS, BLOCK
                )
                max_score, exp_sum, left_acc, right_acc = state
                tl.debug_barrier()  # Every thread has read the state that is now replaced.
            else:
                # Merging a lone split into the empty state changes no bit.
                max_score, exp_sum = (
                    tl.full((QUERIES,), _NO_SCORE, tl.float32),
                    tl.full((QUERIES,), 0, tl.float32),
                )
                left_acc = tl.full((QUERIES, VALUE_DIMS // 2), 0, tl.float32)
                right_acc = left_acc
                empty = max_score, exp_sum, left_acc, right_acc
                splits = tl.minimum((high + RUN - 1) // RUN, SPLITS)
                splits = tl.where(split == _ALL_SPLITS, splits, split + 1)
                for each in range(tl.maximum(split, 0), splits):
                    state = _scan_split(
                        empty,
                        tile,
                        kv,
                        each,
                        scales,
                        position_bias,
                        HEAD_DIM,
                        VALUE_DIM,
                        PATHS,
                        BLOCK,
                    )
                    max_score, exp_sum, old, new = _merge_softmax(
                        max_score, exp_sum, state[0], state[1]
                    )
                    left_acc = _merge_acc(left_acc, old, state[2], new)
                    right_acc = _merge_acc(right_acc, old, state[3], new)

            if not PATHS and split == _ALL_SPLITS:
                exp_sum = _with_sink(exp_sum, max_score, sinks, own_head, valid)
                _store_output(out, rounded, unit, left, left_acc, exp_sum, valid, VALUE_DIM)
                _store_output(out, rounded, unit, right, right_acc, exp_sum, valid, VALUE_DIM)
            else:
                tl.store(acc_at[:, None] + left, left_acc, valid[:, None] & (left < VALUE_DIM))
                tl.store(acc_at[:, None] + right, right_acc, valid[:, None] & (right < VALUE_DIM))
                tl.store(max_scores + partial, max_score, valid)
                tl.store(exp_sums + partial, exp_sum, valid)


@triton.jit
def _scan_split(
    state,
    tile,
    kv,
    split,
    scales,
    position_bias,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PATHS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Continue an online softmax over the split's blocks from position `low` to `high`."""
    PER_RUN: tl.constexpr = RUN // BLOCK
    max_score, exp_sum, left_acc, right_acc = state
    query, scale, oldest, limit, low, high, own, own_head, reach = tile
    key_cache, value_cache, metadata, item, windowed, head, kv_heads = kv
    chain_end, path_at = tl.load(item + 5), tl.load(item + 8)
    pages_at = tl.load(item + 6 + windowed)
    dtype: tl.constexpr = query[0].dtype
    HALF: tl.constexpr = left_acc.shape[1]
    dim = tl.arange(0, query[0].shape[1])[None, :]
    left, right = tl.arange(0, HALF)[None, :], tl.arange(HALF, 2 * HALF)[None, :]

    first = _blocks_before(low // BLOCK, split, PER_RUN)
    for i in range(first, _blocks_before((high + BLOCK - 1) // BLOCK, split, PER_RUN)):
        block = i + (i // PER_RUN * (SPLITS - 1) + split) * PER_RUN
        position = block * BLOCK + tl.arange(0, BLOCK)
        # Nothing is loaded from outside this range, where a window's pages may be stale.
        written = (position >= low) & (position < high)
        if PATHS:
            paged = position < chain_end
            listed = tl.where(paged, pages_at + position // PAGE, path_at + position - chain_end)
            entry = tl.load(metadata + listed, written, 0)
            slot = tl.where(paged, entry * PAGE + position % PAGE, entry)
            line = line_of(slot, head, kv_heads)
        else:
            line = _paged_lines(metadata + pages_at, block, high, head, kv_heads, BLOCK)
        keys = load_heads(key_cache + line * HEAD_DIM, dim, written, HEAD_DIM)
        left_values = load_heads(value_cache + line * VALUE_DIM, left, written, VALUE_DIM)
        right_values = load_heads(value_cache + line * VALUE_DIM, right, written, VALUE_DIM)
        if scales is not None:
            key_scale, value_scale = load_scales(scales, line, written)
            keys = from_bytes(keys, key_scale, dtype)
            left_values = from_bytes(left_values, value_scale, dtype)
            right_values = from_bytes(right_values, value_scale, dtype)

        scores = tl.dot(query[0], keys.T, input_precision="ieee")
        if len(query) > 1:
            scores = tl.dot(query[1], left_values.T, scores, "ieee")
            scores = tl.dot(query[2], right_values.T, scores, "ieee")
        seen = (position[None, :] >= oldest[:, None]) & (position[None, :] < limit[:, None])
        scores *= scale
        if position_bias is not None:
            distance = tl.minimum(tl.maximum(position[None, :] - own[:, None], -reach), reach)
            entry_at = own_head[:, None] * (2 * reach + 1) + reach + distance
            scores = tl.fma(tl.load(position_bias + entry_at), _LOG2_E, scores)
        scores = tl.where(seen, scores, -float("inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        decay = tl.where(new_max == max_score, 1.0, tl.exp2(max_score - new_max))
        weights = tl.exp2(scores - new_max[:, None])
        exp_sum = exp_sum * decay + tl.sum(weights, 1)
        weights, decay = weights.to(dtype), decay[:, None]
        left_acc = tl.dot(weights, left_values, left_acc * decay, "ieee")
        right_acc = tl.dot(weights, right_values, right_acc * decay, "ieee")
        max_score = new_max
    return max_score, exp_sum, left_acc, right_acc


@triton.jit(do_not_specialize=["ends_at", "partials_at", "rows", "heads"])
def merge_splits(
    accs,
    max_scores,
    exp_sums,
    metadata,
    ends_at,
    partials_at,
    sinks,
    out,
    rounded,
    rows,
    heads,
    VALUE_DIM: tl.constexpr,
    UNITS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
):
    """Merge the partial results of the rows that were split. A row of padding gets zeros."""
    overlap.begin()
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)
    dim, row = tl.arange(0, VALUE_DIMS)[None, :], unit // heads
    partial = tl.load(metadata + partials_at + row, row < rows, -1)
    valid = partial >= 0
    if tl.max(partial, 0) >= 0:
        end = tl.load(metadata + ends_at + row, valid, 0)
        first = (partial.to(tl.int64) * heads + unit % heads) * SPLITS
        max_score, exp_sum = (
            tl.full((UNITS,), _NO_SCORE, tl.float32),
            tl.full((UNITS,), 0, tl.float32),
        )
        acc = tl.full((UNITS, VALUE_DIMS), 0, tl.float32)
        loaded = ()  # First, so that all loads are under way at once.
        for split in tl.static_range(SPLITS):
            at, used = first + split, end > split * RUN
            loaded += tl.load(max_scores + at, used, _NO_SCORE), tl.load(exp_sums + at, used, 0.0)
            loaded += (load_heads(accs + at * VALUE_DIM, dim, used, VALUE_DIM),)
        for i in tl.static_range(0, 3 * SPLITS, 3):
            max_score, exp_sum, old, new = _merge_softmax(
                max_score, exp_sum, loaded[i], loaded[i + 1]
            )
            acc = _merge_acc(acc, old, loaded[i + 2], new)
        exp_sum = _with_sink(exp_sum, max_score, sinks, unit % heads, valid)
        exp_sum = tl.where(end > 0, exp_sum, 1.0)
        _store_output(out, rounded, unit.to(tl.int64), dim, acc, exp_sum, valid, VALUE_DIM)
