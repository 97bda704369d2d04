"""Paged attention for chains and trees.

Positions are dealt to LANES lanes in runs of RUN. A lane keeps a running softmax over its blocks,
in the order of their positions, and a row merges its lanes at the end. So the arithmetic depends on
the positions alone, while one long sequence still fills the GPU.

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
LANES = tl.constexpr(layout.LANES)
RUN = tl.constexpr(layout.RUN)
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
    sound = tl.min((tl.abs(value) < float("inf")).to(tl.int32), 1)[:, None] != 0
    key = cache + _key_at(slot, head - heads, kv_heads, HEAD_DIM) + dim
    tl.store(key, tl.where(sound, x, float("nan")).to(dtype), mask & is_key)
    tl.store(key + kv_heads * PAGE * HEAD_DIM, tl.where(sound, value, 0.0).to(dtype), mask & is_key)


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
def _blocks_before(block, lane, PER_RUN: tl.constexpr):
    """How many of the blocks before this one belong to the lane."""
    within = block % (LANES * PER_RUN) - lane * PER_RUN
    return block // (LANES * PER_RUN) * PER_RUN + tl.minimum(tl.maximum(within, 0), PER_RUN)


@triton.jit(
    do_not_specialize=[
        "list_at",
        "order_at",
        "positions_at",
        "limits_at",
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
    sums,
    peaks,
    masses,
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
    PER_RUN: tl.constexpr = RUN // BLOCK
    overlap.release()
    items, count = plan + tl.load(plan + list_at), tl.load(plan + list_at + 1)
    # No kernel writes the plan. So idle programs end at once, and make room for later kernels.
    if tl.program_id(0) < tl.maximum(count * kv_heads, 1):
        overlap.wait()
    dim = tl.arange(0, DIMS)[None, :]
    # Values go in two halves. Given a product that is wider than it is high, Triton would deal its
    # columns to the warps on Ampere, and the softmax would cross them in every block.
    left, right = tl.arange(0, DIMS // 2)[None, :], tl.arange(DIMS // 2, DIMS)[None, :]
    for work in range(tl.program_id(0), count * kv_heads, tl.num_programs(0)):
        item, head = items + work // kv_heads * _ITEM, work % kv_heads
        first_row, row_count, lane = tl.load(item), tl.load(item + 1), tl.load(item + 2)
        begin, stop = tl.load(item + 3), tl.load(item + 4)
        chain_end, pages_at, path_at = tl.load(item + 5), tl.load(item + 6), tl.load(item + 7)

        # The rows, and the heads of a group, share each read of the KV.
        for start in range(0, row_count * group, QUERIES):
            index = start + tl.arange(0, QUERIES)
            live = index < row_count * group
            row = first_row + index // group
            if PATHS:
                row = tl.load(plan + order_at + row, live, 0)
            unit = (row.to(tl.int64) * kv_heads + head) * group + index % group
            query = _heads(queries + unit * HEAD_DIM, dim, live, HEAD_DIM)
            own = tl.load(plan + positions_at + row, live, stop)
            oldest = tl.maximum(tl.minimum(skip, own), own - window + 1)
            limit = tl.minimum(tl.load(plan + limits_at + row, live, 0), stop)
            low, high = tl.maximum(tl.min(oldest, 0), begin), tl.max(limit, 0)

            state, resumed = unit * LANES + lane, (lane * RUN < begin) & PATHS
            totals = sums + state * HEAD_DIM
            left_total = _heads(totals, left, live & resumed, HEAD_DIM)
            right_total = _heads(totals, right, live & resumed, HEAD_DIM)
            peak = tl.load(peaks + state, live & resumed, _FLOOR)
            mass = tl.load(masses + state, live & resumed, 0.0)
            first = _blocks_before(low // BLOCK, lane, PER_RUN)
            for i in range(first, _blocks_before((high + BLOCK - 1) // BLOCK, lane, PER_RUN)):
                block = i + (i // PER_RUN * (LANES - 1) + lane) * PER_RUN
                position = block * BLOCK + tl.arange(0, BLOCK)
                written = (position >= low) & (position < high)
                if PATHS:
                    paged = position < chain_end
                    listed = tl.where(
                        paged, pages_at + position // PAGE, path_at + position - chain_end
                    )
                    entry = tl.load(plan + listed, written, 0)
                    slot = tl.where(paged, entry * PAGE + position % PAGE, entry)
                    key = cache + _key_at(slot, head, kv_heads, HEAD_DIM)
                else:
                    key = cache + _paged_keys(
                        plan + pages_at, block, high, head, kv_heads, HEAD_DIM, BLOCK
                    )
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

            tl.debug_barrier()  # Every thread has read the state that is now replaced.
            tl.store(totals[:, None] + left, left_total, live[:, None] & (left < HEAD_DIM))
            tl.store(totals[:, None] + right, right_total, live[:, None] & (right < HEAD_DIM))
            tl.store(peaks + state, peak, live)
            tl.store(masses + state, mass, live)


@triton.jit(do_not_specialize=["ends_at", "rows", "heads"])
def merge(
    sums,
    peaks,
    masses,
    plan,
    ends_at,
    out,
    rounded,
    rows,
    heads,
    HEAD_DIM: tl.constexpr,
    UNITS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """Join the lanes of each head of each row. A row of padding has none, and gets zeros."""
    overlap.begin()
    unit = (tl.program_id(0) * UNITS + tl.arange(0, UNITS)).to(tl.int64)[:, None]
    live = unit < rows * heads
    lane, dim = tl.arange(0, LANES)[None, :], tl.arange(0, DIMS)[None, :]
    end = tl.load(plan + ends_at + unit // heads, live, 0)
    state, used = unit * LANES + lane, lane * RUN < end
    peak = tl.load(peaks + state, used, _FLOOR)
    weight = tl.exp2(peak - tl.max(peak, 1)[:, None])
    mass = tl.sum(weight * tl.load(masses + state, used, 0.0), 1)[:, None]
    at = state[:, :, None] * HEAD_DIM + dim[:, None, :]
    parts = tl.load(sums + at, used[:, :, None] & (dim < HEAD_DIM)[:, None, :], 0.0)
    value = tl.where(end > 0, tl.sum(weight[:, :, None] * parts, 1) / mass, 0.0)
    emit(out, rounded, unit * HEAD_DIM + dim, value, live & (dim < HEAD_DIM))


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
