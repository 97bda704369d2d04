"""The matmul and the embedding lookup, for every weight format.

The weights are the left operand, so the tensor cores' fixed dimension runs over outputs and their
free one over rows. Then one instruction serves every row count, and unpacked weights stay in
registers. An output adds its columns in order within each split, and then its splits in order.
"""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels import overlap
from surefoot.backends.cuda.kernels.dequantize import (
    dequantized,
    dequantized_fp4,
    dequantized_two_level,
)
from surefoot.backends.cuda.kernels.rowwise import activated, gated, store_activation

# A matrix is stored as [panels, blocks of columns, PANEL outputs, a block's values].
PANEL = tl.constexpr(128)
GATES = tl.constexpr(8)  # Gate and up outputs alternate in runs of this, so a thread has both.
MAX_SPLITS = tl.constexpr(8)
WORDS = tl.constexpr(16)  # In one output's block of quantized values.


@triton.jit
def _first_lines(outputs, blocks):
    """A line is one output's values in one block. This indexes each output's first one."""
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
    if KIND == "fp4":
        values = dequantized_fp4(values, scales, lines, BLOCK, GROUPS, RUN)
    elif KIND == "int4" or KIND == "int8" or KIND == "fp8":
        values = dequantized(values, scales + lines * (2 * GROUPS), KIND, BLOCK, GROUPS, RUN)
    elif KIND != "float":
        values = dequantized_two_level(values, scales, lines, KIND, BLOCK, GROUPS, RUN)
    return values


@triton.jit
def _epilogue(
    y,
    row,
    valid,
    output_scales,
    addend,
    bias,
    residual,
    out,
    rounded,
    width,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
):
    """Scale `y[rows, outputs]`, add the addend and the bias, activate it, add the residual, and
    store it. The addend's rows are whole panels.
    """
    ROWS: tl.constexpr = y.shape[0]
    OUTPUTS: tl.constexpr = y.shape[1]
    RESULTS: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    if output_scales is not None:
        y *= tl.load(output_scales + output)[None, :]
    if addend is not None:
        stride = tl.cdiv(width * (OUTPUTS // RESULTS), PANEL) * PANEL
        y += tl.load(addend + row[:, None] * stride + output[None, :], valid[:, None], 0.0)
    if bias is not None:
        y += tl.load(bias + output)[None, :]
    if GATED:
        gate, rest = y.reshape(ROWS, RESULTS // GATES, 2, GATES).permute(0, 1, 3, 2).split()
        result = gated(gate, rest, ACTIVATION).reshape(ROWS, RESULTS)
    else:
        result = activated(y, ACTIVATION)
    column = (tl.program_id(1) * RESULTS + tl.arange(0, RESULTS))[None, :]
    at, mask = row[:, None] * width + column, valid[:, None] & (column < width)
    if residual is not None:
        result += tl.load(residual + at, mask, 0.0)
    store_activation(out, rounded, at, result, mask)


@triton.jit(do_not_specialize=["rows", "blocks", "splits", "repeats", "ahead"])
def matmul(
    x,
    packed,
    scales,
    output_scales,
    addend,
    bias,
    residual,
    out,
    rounded,
    partials,
    expert_table,
    expert_rows,
    repeats,
    rows,
    columns,
    width,
    blocks,
    splits,
    prefetch_blocks,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    RUN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    SUM_SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    """The grid's axes are rows, outputs, and either splits or experts.

    With `partials`, a program stores the sums of one split there. With SUM_SPLITS, it adds up all
    splits itself. A row of `expert_table` holds an expert's number, and the offsets of its weights,
    scales, output scales and bias from those given. Its row of `expert_rows` holds a count, and
    then the rows of `out` that it computes.
    """
    if expert_table is None:
        _prefetch(packed, blocks, prefetch_blocks, KIND, BLOCK, OUTPUTS)
    overlap.wait()
    count = rows
    if expert_table is not None:
        expert = expert_table + 5 * tl.program_id(2)
        queue = expert_rows + tl.load(expert) * (rows + 1)
        count = tl.load(queue)
        packed += tl.multiple_of(tl.load(expert + 1), 16)
        if scales is not None:
            scales += tl.multiple_of(tl.load(expert + 2), 16)
        if output_scales is not None:
            output_scales += tl.multiple_of(tl.load(expert + 3), 16)
        if bias is not None:
            bias += tl.multiple_of(tl.load(expert + 4), 16)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    lines = _first_lines(output, blocks)

    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        row = (start + tl.arange(0, ROWS)).to(tl.int64)
        valid = row < count
        source = row
        if expert_table is not None:
            row = tl.load(queue + 1 + row, valid, 0).to(tl.int64)
            source = row // repeats
        inputs = x + source[:, None] * columns
        operands = (inputs, valid, columns, packed, scales, lines, blocks, splits)

        if partials is not None:
            sums = _split(operands, tl.program_id(2), KIND, BLOCK, GROUPS, RUN)
            overlap.release()
            at = (tl.program_id(2) * rows + row) * (tl.num_programs(1) * OUTPUTS)
            tl.store(partials + at[None, :] + output[:, None], sums, valid[None, :])
        else:
            if SUM_SPLITS:
                sums = tl.full((OUTPUTS, ROWS), 0, tl.float32)
                for split in range(splits):
                    sums += _split(operands, split, KIND, BLOCK, GROUPS, RUN)
            else:
                sums = _split(operands, 0, KIND, BLOCK, GROUPS, RUN)
            overlap.release()
            _epilogue(
                sums.T,
                row,
                valid,
                output_scales,
                addend,
                bias,
                residual,
                out,
                rounded,
                width,
                ACTIVATION,
                GATED,
            )


@triton.jit
def _prefetch(
    packed, blocks, prefetch_blocks, KIND: tl.constexpr, BLOCK: tl.constexpr, OUTPUTS: tl.constexpr
):
    """Prefetch this program's first blocks of weights into L2, while earlier kernels end."""
    STORED: tl.constexpr = BLOCK if KIND == "float" else WORDS
    BYTES: tl.constexpr = OUTPUTS * STORED * packed.dtype.element_ty.primitive_bitwidth // 8
    first = tl.program_id(2) * blocks // tl.num_programs(2)
    for block in range(first, tl.minimum(first + prefetch_blocks, blocks)):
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
    inputs, valid, columns, packed, scales, lines, blocks, splits = operands
    sums = tl.full((lines.shape[0], valid.shape[0]), 0, tl.float32)
    for block in range(split * blocks // splits, (split + 1) * blocks // splits):
        column = (block * BLOCK + tl.arange(0, BLOCK))[None, :]
        x = tl.load(inputs + column, valid[:, None] & (column < columns), 0.0)
        weights = _weights(packed, scales, lines + block * PANEL, KIND, BLOCK, GROUPS, RUN)
        sums = tl.dot(weights, x.T, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["rows", "splits"])
def sum_splits(
    partials,
    output_scales,
    addend,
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
    """Add up what `matmul` has left in `partials`, as it would have done itself."""
    overlap.begin()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    sums = tl.full((ROWS, OUTPUTS), 0, tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        at = (split * rows + row)[:, None] * stride + output[None, :]
        sums += tl.load(partials + at, (row < rows)[:, None] & (split < splits), 0.0)
    _epilogue(
        sums,
        row,
        row < rows,
        output_scales,
        addend,
        bias,
        residual,
        out,
        rounded,
        width,
        ACTIVATION,
        GATED,
    )


@triton.jit(do_not_specialize=["at", "first", "entries", "rows", "blocks"])
def embedding(
    metadata,
    at,
    first,
    entries,
    packed,
    scales,
    output_scales,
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
    """Row `r` gets entry `metadata[at + r] - first`, or zeros if the table has none such."""
    overlap.begin()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    entry = tl.load(metadata + at + row, row < rows, 0) - first
    held = (entry >= 0) & (entry < entries)
    lines = _first_lines(tl.where(held, entry, 0), blocks) + tl.program_id(1) * PANEL
    value = _weights(packed, scales, lines, KIND, BLOCK, GROUPS, RUN).to(tl.float32)
    if output_scales is not None:
        value *= tl.load(output_scales + entry, held, 0.0)[:, None]
    value = tl.where(held[:, None], value * factor, 0.0)
    _epilogue(value, row, row < rows, None, None, None, residual, out, None, width, None, False)
