"""Paged attention for chains and trees.

Positions are dealt to SPLITS splits in runs of RUN. A split keeps a running softmax over its
blocks, in the order of their positions, and a row merges its splits in order. So the arithmetic
depends on the positions alone. Where there are few rows, each split gets a program, and `merge`
joins their partial results. Where there are many, one program takes a row's splits in turn.

A block that a row cannot see leaves its state as it was, to the bit. That needs finite values, as
a weight of zero would not hide a NaN: so `store` moves a value's fault into its key.

`surefoot.backends.cuda.rows` lays out the plan. A cache is [pages, 2, kv_heads, PAGE, head_dim].
"""

import triton
import triton.language as tl

from surefoot.backends.cuda import rows as layout
from surefoot.backends.cuda.kernels import overlap
from surefoot.backends.cuda.kernels.rowwise import emit
from surefoot.core.batch import PAGE_SIZE

PAGE = tl.constexpr(PAGE_SIZE)
SPLITS = tl.constexpr(layout.SPLITS)
RUN = tl.constexpr(layout.RUN)
_TILE_ROWS = tl.constexpr(layout.TILE_ROWS)
_ALL_SPLITS = tl.constexpr(layout.ALL_SPLITS)
_ITEM = tl.constexpr(len(layout.Item._fields))
_FLOOR = tl.constexpr(-1e30)  # The peak before any score. It is finite, so differences are too.


@triton.jit
def _key_at(slot, head, kv_heads, HEAD_DIM: tl.constexpr):
    """The value lies `kv_heads` heads further on."""
    return (((slot // PAGE).to(tl.int64) * 2 * kv_heads + head) * PAGE + slot % PAGE) * HEAD_DIM


@triton.jit(do_not_specialize=["ends_at", "slots_at", "rope_length", "rows", "heads", "kv_heads"])
def store(
    qkv,
    plan,
    ends_at,
    slots_at,
    rope,
    rope_length,
    q_norm,
    k_norm,
    eps,
    queries,
    cache,
    rows,
    heads,
    kv_heads,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    UNITS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """Norm, rotate and round. A unit is a query head of one row, or a key head with its value."""
    overlap.begin()
    unit = (tl.program_id(0) * UNITS + tl.arange(0, UNITS))[:, None]
    row, head = unit // (heads + kv_heads), unit % (heads + kv_heads)
    dim = tl.arange(0, DIMS)[None, :]
    position = tl.load(plan + ends_at + row, row < rows, 0) - 1
    slot = tl.load(plan + slots_at + row, row < rows, 0)
    mask = (position >= 0) & (dim < HEAD_DIM)
    is_key = head >= heads
    source = qkv + (row.to(tl.int64) * (heads + 2 * kv_heads) + head) * HEAD_DIM

    x = tl.load(source + dim, mask, 0.0)
    factor = tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + eps)[:, None]
    x = _normed(x, factor, dim, is_key, q_norm, k_norm, HEAD_DIM)
    if rope is not None:
        turns = mask & (dim < 2 * HALF) & (position < rope_length)
        across = tl.where(dim < HALF, dim + HALF, dim - HALF)
        partner = tl.load(source + across, turns, 0.0)
        partner = _normed(partner, factor, across, is_key, q_norm, k_norm, HEAD_DIM)
        angle = rope + position.to(tl.int64) * (2 * HALF) + dim % HALF
        cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + HALF, turns, 0.0)
        x = x * cos + tl.where(dim < HALF, -partner, partner) * sin

    dtype = cache.dtype.element_ty
    at = (row.to(tl.int64) * heads + head) * HEAD_DIM + dim
    tl.store(queries + at, x.to(dtype), mask & ~is_key)

    value = tl.load(source + kv_heads * HEAD_DIM + dim, mask & is_key, 0.0).to(dtype).to(tl.float32)
    finite = tl.min((tl.abs(value) < float("inf")).to(tl.int32), 1)[:, None] != 0
    key = cache + _key_at(slot, head - heads, kv_heads, HEAD_DIM) + dim
    tl.store(key, tl.where(finite, x, float("nan")).to(dtype), mask & is_key)
    tl.store(
        key + kv_heads * PAGE * HEAD_DIM, tl.where(finite, value, 0.0).to(dtype), mask & is_key
    )


@triton.jit
def _normed(x, factor, dim, is_key, q_norm, k_norm, HEAD_DIM: tl.constexpr):
    if q_norm is not None:
        x = tl.where(is_key, x, x * factor * tl.load(q_norm + dim, dim < HEAD_DIM, 0.0))
    if k_norm is not None:
        x = tl.where(is_key, x * factor * tl.load(k_norm + dim, dim < HEAD_DIM, 0.0), x)
    return x


@triton.jit
def _heads(starts, dim, wanted, HEAD_DIM: tl.constexpr):
    return tl.load(starts[:, None] + dim, wanted[:, None] & (dim < HEAD_DIM), 0.0)


@triton.jit
def _paged_keys(pages, block, end, head, kv_heads, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Where a block's keys are. It lies in one page or in two, so most of the work is scalar."""
    start, within = block * BLOCK, tl.arange(0, BLOCK)
    at = _key_at(tl.load(pages + start // PAGE) * PAGE + start % PAGE, head, kv_heads, HEAD_DIM)
    if BLOCK > PAGE:
        second = tl.load(pages + start // PAGE + 1, start + PAGE < end, 0)
        at = tl.where(within < PAGE, at, _key_at(second * PAGE, head, kv_heads, HEAD_DIM))
    return at + within % PAGE * HEAD_DIM


@triton.jit
def _blocks_before(block, split, PER_RUN: tl.constexpr):
    """How many of the blocks before this one belong to the split."""
    within = block % (SPLITS * PER_RUN) - split * PER_RUN
    return block // (SPLITS * PER_RUN) * PER_RUN + tl.minimum(tl.maximum(within, 0), PER_RUN)


@triton.jit
def _merged(peak, mass, split_peak, split_mass):
    """Join a split's softmax to that of the splits before it. Also returns `_mixed`'s weights."""
    higher = tl.maximum(peak, split_peak)
    old = tl.where(higher == peak, 1.0, tl.exp2(peak - higher))
    new = tl.where(higher == split_peak, 1.0, tl.exp2(split_peak - higher))
    return higher, tl.fma(mass, old, split_mass * new), old[:, None], new[:, None]


@triton.jit
def _mixed(total, old, split_total, new):
    return tl.fma(total, old, split_total * new)


@triton.jit
def _emit(out, rounded, unit, dim, total, mass, live, HEAD_DIM: tl.constexpr):
    value = total * tl.div_rn(1.0, mass)[:, None]
    emit(out, rounded, unit[:, None] * HEAD_DIM + dim, value, live[:, None] & (dim < HEAD_DIM))


@triton.jit(
    do_not_specialize=[
        "list_at",
        "order_at",
        "positions_at",
        "limits_at",
        "partials_at",
        "window",
        "skip",
        "group",
        "kv_heads",
    ]
)
def scan(
    queries,
    cache,
    plan,
    list_at,
    order_at,
    positions_at,
    limits_at,
    partials_at,
    sums,
    peaks,
    masses,
    out,
    rounded,
    scale,
    window,
    skip,
    group,
    kv_heads,
    HEAD_DIM: tl.constexpr,
    PATHS: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
    DIMS: tl.constexpr,
):
    """Work through one of the plan's lists of items, whose length the grid need not know.

    There is one shape of tile, so prompts, decodes and drafts all run the same instructions.
    """
    overlap.release()
    items, tall = plan + tl.load(plan + list_at), tl.load(plan + list_at + 2)
    # For each KV head, an item is one piece of work, or `group` pieces if it has many rows.
    pieces = (tl.load(plan + list_at + 1) + tall * (group - 1)) * kv_heads
    # No kernel writes the lists. So idle programs end at once, and make room for later kernels.
    if tl.program_id(0) < tl.maximum(pieces, 1):
        overlap.wait()
    dim = tl.arange(0, DIMS)[None, :]
    # Values go in two halves. Given a product that is wider than it is high, Triton would deal its
    # columns to the warps on Ampere, and the softmax would cross them in every block.
    left, right = tl.arange(0, DIMS // 2)[None, :], tl.arange(DIMS // 2, DIMS)[None, :]
    for work in range(tl.program_id(0), pieces, tl.num_programs(0)):
        piece, head = work // kv_heads, work % kv_heads
        is_tall = piece < tall * group
        item = items + tl.where(is_tall, piece // group, piece - tall * (group - 1)) * _ITEM
        first_row, count, split = tl.load(item), tl.load(item + 1) * group, tl.load(item + 2)
        begin, stop = tl.load(item + 3), tl.load(item + 4)
        kv = cache, plan, item, head, kv_heads
        first = tl.where(is_tall, piece % group * _TILE_ROWS, 0)
        count = tl.where(is_tall, tl.minimum(first + _TILE_ROWS, count), count)

        # The rows, and the heads of a group, share each read of the KV.
        for start in range(first, count, QUERIES):
            index = start + tl.arange(0, QUERIES)
            live, row = index < count, first_row + index // group
            if PATHS:
                row = tl.load(plan + order_at + row, live, 0)
            own_head = head * group + index % group
            unit = row.to(tl.int64) * kv_heads * group + own_head
            query = _heads(queries + unit * HEAD_DIM, dim, live, HEAD_DIM)
            own = tl.load(plan + positions_at + row, live, stop)
            oldest = tl.maximum(tl.minimum(skip, own), own - window + 1)
            limit = tl.minimum(tl.load(plan + limits_at + row, live, 0), stop)
            low, high = tl.maximum(tl.min(oldest, 0), begin), tl.max(limit, 0)
            asking = query, scale, oldest, limit, low, high
            partial = tl.load(plan + partials_at + row, live, 0).to(tl.int64)
            partial = (partial * kv_heads * group + own_head) * SPLITS + split
            totals = sums + partial * HEAD_DIM

            if PATHS:
                resumed = live & (split * RUN < begin)
                state = (
                    tl.load(peaks + partial, resumed, _FLOOR),
                    tl.load(masses + partial, resumed, 0.0),
                    _heads(totals, left, resumed, HEAD_DIM),
                    _heads(totals, right, resumed, HEAD_DIM),
                )
                state = _scan_split(state, asking, kv, split, HEAD_DIM, PATHS, BLOCK)
                peak, mass, left_total, right_total = state
                tl.debug_barrier()  # Every thread has read the state that is now replaced.
            else:
                # Merging a lone split into the empty state changes no bit.
                peak, mass = (
                    tl.full((QUERIES,), _FLOOR, tl.float32),
                    tl.full((QUERIES,), 0, tl.float32),
                )
                left_total = tl.full((QUERIES, DIMS // 2), 0, tl.float32)
                right_total = left_total
                empty = peak, mass, left_total, right_total
                splits = tl.minimum((high + RUN - 1) // RUN, SPLITS)
                splits = tl.where(split == _ALL_SPLITS, splits, split + 1)
                for each in range(tl.maximum(split, 0), splits):
                    state = _scan_split(empty, asking, kv, each, HEAD_DIM, PATHS, BLOCK)
                    peak, mass, old, new = _merged(peak, mass, state[0], state[1])
                    left_total = _mixed(left_total, old, state[2], new)
                    right_total = _mixed(right_total, old, state[3], new)

            if not PATHS and split == _ALL_SPLITS:
                _emit(out, rounded, unit, left, left_total, mass, live, HEAD_DIM)
                _emit(out, rounded, unit, right, right_total, mass, live, HEAD_DIM)
            else:
                tl.store(totals[:, None] + left, left_total, live[:, None] & (left < HEAD_DIM))
                tl.store(totals[:, None] + right, right_total, live[:, None] & (right < HEAD_DIM))
                tl.store(peaks + partial, peak, live)
                tl.store(masses + partial, mass, live)


@triton.jit
def _scan_split(
    state, asking, kv, split, HEAD_DIM: tl.constexpr, PATHS: tl.constexpr, BLOCK: tl.constexpr
):
    """Take a running softmax through the split's blocks from position `low` to `high`."""
    PER_RUN: tl.constexpr = RUN // BLOCK
    peak, mass, left_total, right_total = state
    query, scale, oldest, limit, low, high = asking
    cache, plan, item, head, kv_heads = kv
    chain_end, pages_at, path_at = tl.load(item + 5), tl.load(item + 6), tl.load(item + 7)
    DIMS: tl.constexpr = query.shape[1]
    dim = tl.arange(0, DIMS)[None, :]
    left, right = tl.arange(0, DIMS // 2)[None, :], tl.arange(DIMS // 2, DIMS)[None, :]

    first = _blocks_before(low // BLOCK, split, PER_RUN)
    for i in range(first, _blocks_before((high + BLOCK - 1) // BLOCK, split, PER_RUN)):
        block = i + (i // PER_RUN * (SPLITS - 1) + split) * PER_RUN
        position = block * BLOCK + tl.arange(0, BLOCK)
        written = (position >= low) & (position < high)
        if PATHS:
            paged = position < chain_end
            listed = tl.where(paged, pages_at + position // PAGE, path_at + position - chain_end)
            entry = tl.load(plan + listed, written, 0)
            slot = tl.where(paged, entry * PAGE + position % PAGE, entry)
            key = cache + _key_at(slot, head, kv_heads, HEAD_DIM)
        else:
            key = cache + _paged_keys(plan + pages_at, block, high, head, kv_heads, HEAD_DIM, BLOCK)
        value = key + kv_heads * PAGE * HEAD_DIM
        keys = _heads(key, dim, written, HEAD_DIM)
        left_values = _heads(value, left, written, HEAD_DIM)
        right_values = _heads(value, right, written, HEAD_DIM)

        scores = tl.dot(query, keys.T, input_precision="ieee") * scale
        seen = (position[None, :] >= oldest[:, None]) & (position[None, :] < limit[:, None])
        scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.where(higher == peak, 1.0, tl.exp2(peak - higher))
        weights = tl.exp2(scores - higher[:, None])
        mass = mass * decay + tl.sum(weights, 1)
        weights, decay = weights.to(keys.dtype), decay[:, None]
        left_total = tl.dot(weights, left_values, left_total * decay, "ieee")
        right_total = tl.dot(weights, right_values, right_total * decay, "ieee")
        peak = higher
    return peak, mass, left_total, right_total


@triton.jit(do_not_specialize=["ends_at", "partials_at", "rows", "heads"])
def merge(
    sums,
    peaks,
    masses,
    plan,
    ends_at,
    partials_at,
    out,
    rounded,
    rows,
    heads,
    HEAD_DIM: tl.constexpr,
    UNITS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """Finish each head of the rows that `scan` has left split. A row of padding gets zeros."""
    overlap.begin()
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)
    dim, row = tl.arange(0, DIMS)[None, :], unit // heads
    partial = tl.load(plan + partials_at + row, row < rows, -1)
    live = partial >= 0
    if tl.max(partial, 0) >= 0:
        end = tl.load(plan + ends_at + row, live, 0)
        first = (partial.to(tl.int64) * heads + unit % heads) * SPLITS
        peak, mass = tl.full((UNITS,), _FLOOR, tl.float32), tl.full((UNITS,), 0, tl.float32)
        total = tl.full((UNITS, DIMS), 0, tl.float32)
        loaded = ()  # First, so that all loads are under way at once.
        for split in tl.static_range(SPLITS):
            at, used = first + split, end > split * RUN
            loaded += tl.load(peaks + at, used, _FLOOR), tl.load(masses + at, used, 0.0)
            loaded += (_heads(sums + at * HEAD_DIM, dim, used, HEAD_DIM),)
        for i in tl.static_range(0, 3 * SPLITS, 3):
            peak, mass, old, new = _merged(peak, mass, loaded[i], loaded[i + 1])
            total = _mixed(total, old, loaded[i + 2], new)
        mass = tl.where(end > 0, mass, 1.0)
        _emit(out, rounded, unit.to(tl.int64), dim, total, mass, live, HEAD_DIM)


@triton.jit(do_not_specialize=["kv_heads"])
def copy_slots(
    cache, orders, kv_heads, HEAD_DIM: tl.constexpr, UNITS: tl.constexpr, DIMS: tl.constexpr
):
    """`orders` holds the sources, the targets, and how far each layer's cache is from this one."""
    overlap.begin()
    copy, copies = tl.program_id(0), tl.num_programs(0)
    source, target = tl.load(orders + copy), tl.load(orders + copies + copy)
    cache += tl.multiple_of(tl.load(orders + 2 * copies + tl.program_id(1)), 16)
    dim = tl.arange(0, DIMS)[None, :]
    for start in range(0, 2 * kv_heads, UNITS):
        head = (start + tl.arange(0, UNITS))[:, None]
        mask = (head < 2 * kv_heads) & (dim < HEAD_DIM)
        held = tl.load(cache + _key_at(source, head, kv_heads, HEAD_DIM) + dim, mask)
        tl.store(cache + _key_at(target, head, kv_heads, HEAD_DIM) + dim, held, mask)
