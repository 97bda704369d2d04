"""Norms, and the ops that treat each value by itself. A program takes ROWS rows of COLUMNS."""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels import overlap


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)  # Unlike a maximum, this keeps a NaN.
    elif ACTIVATION == "clamped_swiglu":
        x = tl.where(x > 7, 7.0, x)
        x = x / (1 + tl.exp(-1.702 * x))
    return x


@triton.jit
def gated(gate, up, ACTIVATION: tl.constexpr):
    if ACTIVATION == "clamped_swiglu":
        up = tl.where(up > 7, 7.0, tl.where(up < -7, -7.0, up)) + 1
    return activated(gate, ACTIVATION) * up


@triton.jit
def store_activation(out, rounded, at, value, mask):
    """Store an activation, and the copy that a matmul reads."""
    tl.store(out + at, value, mask)
    if rounded is not None:
        tl.store(rounded + at, value.to(rounded.dtype.element_ty), mask)


@triton.jit
def tile(rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit(do_not_specialize=["rows"])
def norm(
    x,
    weight,
    bias,
    eps,
    out,
    rounded,
    rows,
    width,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """An RMS norm or, with a bias, a layer norm. COLUMNS covers the width.

    Each of an activation's GROUPS parts counts as a row here, and has its own weights.
    """
    overlap.begin()
    row, column, mask = tile(rows, width, ROWS, COLUMNS)
    value = tl.load(x + row * width + column, mask, 0.0)
    if GROUPS > 1:
        weight += row % GROUPS * width
    scale = tl.load(weight + column, column < width, 0.0)  # Under way while the row is summed.
    if bias is not None:
        value = tl.where(mask, value - tl.sum(value, 1)[:, None] / width, 0.0)
    value *= tl.rsqrt(tl.sum(value * value, 1) / width + eps)[:, None]
    value *= scale
    if bias is not None:
        value += tl.load(bias + column, column < width, 0.0)
    store_activation(out, rounded, row * width + column, value, mask)


@triton.jit(do_not_specialize=["rows"])
def add(
    x,
    y,
    y_stride,
    out,
    rows,
    width,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    overlap.begin()
    row, column, mask = tile(rows, width, ROWS, COLUMNS)
    value = tl.load(x + row * width + column, mask, 0.0)
    value += tl.load(y + row * y_stride + column, mask, 0.0)
    tl.store(out + row * width + column, activated(value, ACTIVATION), mask)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x,
    y,
    y_stride,
    out,
    rounded,
    rows,
    width,
    PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """If PER_ROW, `y` has one column."""
    overlap.begin()
    row, column, mask = tile(rows, width, ROWS, COLUMNS)
    at, y = row * width + column, y + row * y_stride
    factor = tl.load(y, row < rows, 0.0) if PER_ROW else tl.load(y + column, mask, 0.0)
    store_activation(out, rounded, at, tl.load(x + at, mask, 0.0) * factor, mask)


@triton.jit(do_not_specialize=["size", "rows"])
def convolve_blocks(
    x,
    kernel,
    adjustments,
    size,
    out,
    rounded,
    rows,
    width,
    TAPS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """GROUP channels share an adjustment."""
    overlap.begin()
    row, column, mask = tile(rows, width, ROWS, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(TAPS):
        inside = mask & (row % size >= tap)
        weight = tl.load(adjustments + ((row * TAPS + tap) * width + column) // GROUP, inside, 0.0)
        weight += tl.load(kernel + tap * width + column, column < width, 0.0)
        total += weight * tl.load(x + (row - tap) * width + column, inside, 0.0)
    store_activation(out, rounded, row * width + column, total, mask)


@triton.jit(do_not_specialize=["rows"])
def soft_cap(x, cap, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """In place: `cap * tanh(x / cap)`."""
    overlap.begin()
    row, column, mask = tile(rows, width, ROWS, COLUMNS)
    at = x + row * width + column
    growth = tl.exp(tl.load(at, mask, 0.0) * (2 / cap))
    tl.store(at, (1 - 2 / (growth + 1)) * cap, mask)


@triton.jit(do_not_specialize=["repeats", "rows"])
def gather(
    x,
    stride,
    picks,
    repeats,
    orders,
    which,
    out,
    rows,
    width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Round a matmul's input.

    Row `r` comes from row `picks[r]` or `r // repeats`, with its columns in order `which[r]` or 0.
    """
    overlap.begin()
    row, column, mask = tile(rows, width, ROWS, COLUMNS)
    source = row // repeats
    if picks is not None:
        source = tl.load(picks + row, row < rows, 0).to(tl.int64)
    if orders is None:
        value = tl.load(x + source * stride + column, mask, 0.0)
    else:
        order = row * 0
        if which is not None:
            order += tl.load(which + row, row < rows, 0)
        inputs = tl.load(orders + order * width + column, mask, 0)
        value = tl.load(x + source * stride + inputs, mask, 0.0)
    tl.store(out + row * width + column, value.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["at", "rows"], do_not_specialize_on_alignment=["last_tokens"])
def fill_placeholders(metadata, at, rows, last_tokens, ROWS: tl.constexpr):
    """Replace each negative token `~i` of a metadata by `last_tokens[i]`."""
    overlap.begin()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.load(metadata + at + row, row < rows, 0)
    tl.store(metadata + at + row, tl.load(last_tokens + ~token, token < 0), token < 0)
