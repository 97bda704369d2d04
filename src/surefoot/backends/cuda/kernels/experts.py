"""Routes rows to experts and back. A pair is a row and one of its choices: `row * top_k + rank`."""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels import overlap
from surefoot.backends.cuda.kernels.rowwise import tile


@triton.jit(do_not_specialize=["top_k", "rows"])
def route(
    logits,
    expert_ids,
    weights,
    top_k,
    rows,
    width,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Each pair's expert and weight. Whatever the logits, a row's choices are distinct experts."""
    overlap.begin()
    row, expert, mask = tile(rows, width, ROWS, COLUMNS)
    value = tl.load(logits + row * width + expert, mask, -float("inf"))
    score = tl.where(value == value, value, float("inf"))  # A NaN wins, and so reaches the result.
    mass = tl.exp(value - tl.max(score, 1)[:, None])
    ranks = tl.full((ROWS, COLUMNS), -1, tl.int32)
    for rank in range(top_k):
        left = mask & (ranks < 0)
        best = tl.max(tl.where(left, score, -float("inf")), 1)[:, None]
        choice = tl.min(tl.where(left & (score == best), expert, COLUMNS), 1)[:, None]
        ranks = tl.where(expert == choice, rank, ranks)
    taken = ranks >= 0
    if RENORMALIZE:
        mass = tl.where(taken, mass, 0.0)
    tl.store(expert_ids + row * top_k + ranks, expert.broadcast_to(ROWS, COLUMNS), taken)
    tl.store(weights + row * top_k + ranks, mass / tl.sum(mass, 1)[:, None], taken)


@triton.jit(do_not_specialize=["top_k", "rows"])
def group_by_expert(expert_ids, expert_rows, top_k, rows, PAIRS: tl.constexpr):
    """Fill one expert's row of `expert_rows`: how many pairs it has, and then which."""
    overlap.begin()
    queue = expert_rows + tl.program_id(0).to(tl.int64) * (rows + 1)
    count = 0
    for start in range(0, rows * top_k, PAIRS):
        pair = start + tl.arange(0, PAIRS)
        own = (tl.load(expert_ids + pair, pair < rows * top_k, -1) == tl.program_id(0)).to(tl.int32)
        tl.store(queue + count + tl.cumsum(own, 0), pair, own != 0)
        count += tl.sum(own, 0)
    tl.store(queue, count)


@triton.jit(do_not_specialize=["top_k", "rows"])
def combine(
    results, weights, residual, out, top_k, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """A row adds its experts' results, the best first."""
    overlap.begin()
    row, column, mask = tile(rows, width, ROWS, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for rank in range(top_k):
        pair = row * top_k + rank
        weight = tl.load(weights + pair, row < rows, 0.0)
        total += weight * tl.load(results + pair * width + column, mask, 0.0)
    if residual is not None:
        total += tl.load(residual + row * width + column, mask, 0.0)
    tl.store(out + row * width + column, total, mask)
