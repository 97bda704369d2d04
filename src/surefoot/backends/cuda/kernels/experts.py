"""Routes rows to experts and back. A pair is a row and one of its choices: `row * top_k + rank`.

A row of `routes` holds the ids of its `top_k` experts, and then their weights.
"""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels import overlap
from surefoot.backends.cuda.kernels.rowwise import activated, tile


@triton.jit(do_not_specialize=["top_k", "top_groups", "rows"])
def route(
    logits,
    bias,
    expert_scales,
    routes,
    top_k,
    top_groups,
    scale,
    rows,
    width,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Whatever the logits, a row's choices are distinct experts.

    In the tile, each group of experts is padded to GROUP_COLUMNS, which is a power of two.
    """
    overlap.begin()
    row, column, mask = tile(rows, width, ROWS, COLUMNS)
    expert = column // GROUP_COLUMNS * GROUP_SIZE + column % GROUP_COLUMNS
    exists = (column % GROUP_COLUMNS < GROUP_SIZE) & (expert < GROUPS * GROUP_SIZE)
    mask &= exists
    logit = tl.load(logits + row * (GROUPS * GROUP_SIZE) + expert, mask, -float("inf"))
    if SOFTMAX:
        score = tl.exp(logit - tl.max(logit, 1)[:, None])
        score /= tl.sum(score, 1)[:, None]
    else:
        score = activated(logit, "sigmoid")

    key = score
    if bias is not None:
        key += tl.load(bias + expert, exists, 0.0)
    elif GROUPS == 1:
        key = logit  # The same order, without the ties that rounding makes.
    key = tl.where(key == key, key, float("inf"))  # A NaN wins, and so reaches the result.
    if GROUPS > 1:
        key = _in_best_groups(tl.where(mask, key, -float("inf")), top_groups, GROUP_COLUMNS)

    ranks = tl.full((ROWS, COLUMNS), -1, tl.int32)
    for rank in range(top_k):
        left = mask & (ranks < 0)
        best = tl.max(tl.where(left, key, -float("inf")), 1)[:, None]
        choice = tl.min(tl.where(left & (key == best), column, COLUMNS), 1)[:, None]
        ranks = tl.where(column == choice, rank, ranks)
    taken = ranks >= 0
    if RENORMALIZE:
        score /= tl.sum(tl.where(taken, score, 0.0), 1)[:, None] + 1e-20
    if expert_scales is not None:
        score *= tl.load(expert_scales + expert, exists, 0.0)
    at = routes + row * 2 * top_k + ranks
    tl.store(at, expert.to(tl.float32).broadcast_to(ROWS, COLUMNS), taken)
    tl.store(at + top_k, score * scale, taken)


@triton.jit
def _in_best_groups(key, top_groups, GROUP_COLUMNS: tl.constexpr):
    """Rank the groups by the sum of their best two keys. The losers' keys become -inf."""
    ROWS: tl.constexpr = key.shape[0]
    GROUPS: tl.constexpr = key.shape[1] // GROUP_COLUMNS
    key = key.reshape(ROWS, GROUPS, GROUP_COLUMNS)
    within, best = tl.arange(0, GROUP_COLUMNS)[None, None, :], tl.max(key, 2)
    first = tl.min(tl.where(key == best[:, :, None], within, GROUP_COLUMNS), 2)
    total = best + tl.max(tl.where(within == first[:, :, None], -float("inf"), key), 2)
    own, other, group = total[:, :, None], total[:, None, :], tl.arange(0, GROUPS)
    ahead = (other > own) | ((other == own) & (group[None, None, :] < group[None, :, None]))
    kept = tl.sum(ahead.to(tl.int32), 2) < top_groups
    return tl.where(kept[:, :, None], key, -float("inf")).reshape(ROWS, GROUPS * GROUP_COLUMNS)


@triton.jit(do_not_specialize=["top_k", "rows"])
def group_by_expert(routes, expert_ids, expert_rows, top_k, rows, PAIRS: tl.constexpr):
    """Fill one expert's row of `expert_rows`: how many pairs it has, and then which.

    Those pairs also get its id in `expert_ids`.
    """
    overlap.begin()
    expert = tl.program_id(0)
    queue = expert_rows + expert.to(tl.int64) * (rows + 1)
    count = 0
    for start in range(0, rows * top_k, PAIRS):
        pair = start + tl.arange(0, PAIRS)
        own = tl.load(routes + pair + pair // top_k * top_k, pair < rows * top_k, -1.0) == expert
        tl.store(expert_ids + pair, expert, own)
        tl.store(queue + count + tl.cumsum(own.to(tl.int32), 0), pair, own)
        count += tl.sum(own.to(tl.int32), 0)
    tl.store(queue, count)


@triton.jit(do_not_specialize=["rows"])
def group_by_head(expert_rows, rows, ROWS: tl.constexpr):
    """Like `group_by_expert`, where every row chooses all experts, in their order."""
    overlap.begin()
    head, heads = tl.program_id(0), tl.num_programs(0)
    queue = expert_rows + head.to(tl.int64) * (rows + 1)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)
        tl.store(queue + 1 + row, row * heads + head, row < rows)
    tl.store(queue, rows)


@triton.jit(do_not_specialize=["top_k", "rows"])
def combine(
    results, routes, residual, out, top_k, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """A row adds its experts' results, the best first."""
    overlap.begin()
    row, column, mask = tile(rows, width, ROWS, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for rank in range(top_k):
        pair = row * top_k + rank
        weight = tl.load(routes + (2 * row + 1) * top_k + rank, row < rows, 0.0)
        total += weight * tl.load(results + pair * width + column, mask, 0.0)
    if residual is not None:
        total += tl.load(residual + row * width + column, mask, 0.0)
    tl.store(out + row * width + column, total, mask)
