"""Matrices in every format: multiplied, and looked up.

The weights are the left operand, so the tensor cores' fixed dimension runs over outputs and their
free one over rows. Then one instruction serves every row count, and unpacked weights stay in
registers. An output adds its columns in order within each split, and then its splits in order.
"""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels import overlap
from surefoot.backends.cuda.kernels.dequantize import dequantized
from surefoot.backends.cuda.kernels.rowwise import activated, emit

# A matrix is stored as [panels, blocks of columns, PANEL outputs, a block's values].
PANEL = tl.constexpr(128)
GATES = tl.constexpr(8)  # Gates and their partners take turns in such runs: a pair shares a thread.
MAX_SPLITS = tl.constexpr(8)
WORDS = tl.constexpr(16)  # In one output's block of quantized values.


@triton.jit
def _first_lines(outputs, blocks):
    return (outputs // PANEL).to(tl.int64) * blocks * PANEL + outputs % PANEL


@triton.jit
def _weights(
    packed,
    scales,
    lines,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    RUN: tl.constexpr,
):
    """One block of some outputs."""
    STORED: tl.constexpr = BLOCK if KIND == "float" else WORDS
    values = tl.load(packed + lines[:, None] * STORED + tl.arange(0, STORED)[None, :])
    if KIND != "float":
        values = dequantized(values, scales + lines * (2 * GROUPS), KIND, BLOCK, GROUPS, RUN)
    return values


@triton.jit
def _finish(
    y, row, live, bias, residual, out, rounded, width, ACTIVATION: tl.constexpr, GATED: tl.constexpr
):
    """Store the sums `y[rows, outputs]`."""
    ROWS: tl.constexpr = y.shape[0]
    OUTPUTS: tl.constexpr = y.shape[1]
    RESULTS: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    if bias is not None:
        y += tl.load(bias + tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    if GATED:
        gate, rest = y.reshape(ROWS, RESULTS // GATES, 2, GATES).permute(0, 1, 3, 2).split()
        result = (activated(gate, ACTIVATION) * rest).reshape(ROWS, RESULTS)
    else:
        result = activated(y, ACTIVATION)
    column = (tl.program_id(1) * RESULTS + tl.arange(0, RESULTS))[None, :]
    at, mask = row[:, None] * width + column, live[:, None] & (column < width)
    if residual is not None:
        result += tl.load(residual + at, mask, 0.0)
    emit(out, rounded, at, result, mask)


@triton.jit(do_not_specialize=["rows", "blocks", "splits", "repeats", "ahead"])
def multiply(
    x,
    packed,
    scales,
    bias,
    residual,
    out,
    rounded,
    parts,
    members,
    queues,
    repeats,
    rows,
    columns,
    width,
    blocks,
    splits,
    ahead,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    RUN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    FOLD: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    """The grid's axes are rows, outputs, and either splits or experts.

    With `parts`, a program leaves the sums of one split there. With FOLD, it adds up all splits.
    A row of `members` holds an expert's number, and how far its tensors lie from those given. That
    expert's row of `queues` holds a count, and then the rows of `out` that it computes.
    """
    if members is None:
        _prefetch(packed, blocks, ahead, KIND, BLOCK, OUTPUTS)
    overlap.wait()
    count = rows
    if members is not None:
        member = members + 4 * tl.program_id(2)
        queue = queues + tl.load(member) * (rows + 1)
        count = tl.load(queue)
        packed += tl.multiple_of(tl.load(member + 1), 16)
        if scales is not None:
            scales += tl.multiple_of(tl.load(member + 2), 16)
        if bias is not None:
            bias += tl.multiple_of(tl.load(member + 3), 16)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    lines = _first_lines(output, blocks)

    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        row = (start + tl.arange(0, ROWS)).to(tl.int64)
        live = row < count
        source = row
        if members is not None:
            row = tl.load(queue + 1 + row, live, 0).to(tl.int64)
            source = row // repeats
        inputs = x + source[:, None] * columns
        operands = (inputs, live, columns, packed, scales, lines, blocks, splits)

        if parts is not None:
            sums = _split(operands, tl.program_id(2), KIND, BLOCK, GROUPS, RUN)
            overlap.release()
            at = (tl.program_id(2) * rows + row) * (tl.num_programs(1) * OUTPUTS)
            tl.store(parts + at[None, :] + output[:, None], sums, live[None, :])
        else:
            if FOLD:
                sums = tl.full((OUTPUTS, ROWS), 0, tl.float32)
                for split in range(splits):
                    sums += _split(operands, split, KIND, BLOCK, GROUPS, RUN)
            else:
                sums = _split(operands, 0, KIND, BLOCK, GROUPS, RUN)
            overlap.release()
            _finish(sums.T, row, live, bias, residual, out, rounded, width, ACTIVATION, GATED)


@triton.jit
def _prefetch(
    packed, blocks, ahead, KIND: tl.constexpr, BLOCK: tl.constexpr, OUTPUTS: tl.constexpr
):
    """Keep the memory busy while earlier kernels end, with this program's first blocks."""
    STORED: tl.constexpr = BLOCK if KIND == "float" else WORDS
    BYTES: tl.constexpr = OUTPUTS * STORED * packed.dtype.element_ty.primitive_bitwidth // 8
    first = tl.program_id(2) * blocks // tl.num_programs(2)
    for block in range(first, tl.minimum(first + ahead, blocks)):
        line = _first_lines(tl.program_id(1) * OUTPUTS, blocks) + block * PANEL
        overlap.prefetch(packed + line * STORED, BYTES)


@triton.jit
def _split(
    operands,
    split,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    RUN: tl.constexpr,
):
    inputs, live, columns, packed, scales, lines, blocks, splits = operands
    sums = tl.full((lines.shape[0], live.shape[0]), 0, tl.float32)
    for block in range(split * blocks // splits, (split + 1) * blocks // splits):
        column = (block * BLOCK + tl.arange(0, BLOCK))[None, :]
        x = tl.load(inputs + column, live[:, None] & (column < columns), 0.0)
        weights = _weights(packed, scales, lines + block * PANEL, KIND, BLOCK, GROUPS, RUN)
        sums = tl.dot(weights, x.T, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["rows", "splits"])
def fold(
    parts,
    bias,
    residual,
    out,
    rounded,
    rows,
    stride,
    width,
    splits,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    """Add up what `multiply` has left in `parts`, as it would have done itself."""
    overlap.begin()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    sums = tl.full((ROWS, OUTPUTS), 0, tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        at = (split * rows + row)[:, None] * stride + output[None, :]
        sums += tl.load(parts + at, (row < rows)[:, None] & (split < splits), 0.0)
    _finish(sums, row, row < rows, bias, residual, out, rounded, width, ACTIVATION, GATED)


@triton.jit(do_not_specialize=["at", "first", "entries", "rows", "blocks"])
def look_up(
    plan,
    at,
    first,
    entries,
    packed,
    scales,
    factor,
    residual,
    out,
    rows,
    width,
    blocks,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Row `r` gets entry `plan[at + r] - first`, or zeros if the table has none such."""
    overlap.begin()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    entry = tl.load(plan + at + row, row < rows, 0) - first
    held = (entry >= 0) & (entry < entries)
    lines = _first_lines(tl.where(held, entry, 0), blocks) + tl.program_id(1) * PANEL
    value = _weights(packed, scales, lines, KIND, BLOCK, GROUPS, RUN).to(tl.float32)
    value = tl.where(held[:, None], value * factor, 0.0)
    _finish(value, row, row < rows, None, residual, out, None, width, None, False)
