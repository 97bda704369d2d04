"""The matmul and the embedding lookup, for every weight format.

The weights are the left operand, so the tensor cores' fixed dimension runs over outputs and their
free one over rows. Then one instruction serves every row count, and unpacked weights stay in
registers. An output adds its columns in order within each split, and then its splits in pairs.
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
    addend,
    bias,
    residual,
    out,
    rounded,
    width,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
):
    """Add the addend and the bias to `y[rows, outputs]`, activate it, add the residual, and store
    it. The addend's rows are whole panels.
    """
    ROWS: tl.constexpr = y.shape[0]
    OUTPUTS: tl.constexpr = y.shape[1]
    RESULTS: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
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


@triton.jit(do_not_specialize=["rows", "blocks", "repeats", "prefetch_blocks"])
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
    prefetch_blocks,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    RUN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    STARTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    """The grid's axes are rows, outputs, and either splits or experts.

    STARTS has each split's first block. With `partials`, a program stores the sums of one split
    there. Otherwise it adds up all splits itself.

    A row of `expert_table` holds an expert's number, and the offsets of its weights, scales, output
    scales and bias from those given. Its row of `expert_rows` holds a count, and then the rows of
    `out` that it computes.
    """
    if expert_table is None:
        first, _ = _blocks_of(tl.program_id(2), blocks, STARTS)
        _prefetch(packed, blocks, first, prefetch_blocks, KIND, BLOCK, OUTPUTS)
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
        operands = output, valid, inputs, columns, packed, scales, lines, blocks, output_scales

        if partials is not None:
            sums = _split(operands, tl.program_id(2), KIND, BLOCK, GROUPS, RUN, STARTS)
            overlap.release()
            at = (tl.program_id(2) * rows + row) * (tl.num_programs(1) * OUTPUTS)
            tl.store(partials + at[None, :] + output[:, None], sums, valid[None, :])
        else:
            sums = _splits_in_turn(operands, 0, len(STARTS), KIND, BLOCK, GROUPS, RUN, STARTS)
            overlap.release()
            _epilogue(
                sums.T, row, valid, addend, bias, residual, out, rounded, width, ACTIVATION, GATED
            )


@triton.jit
def _prefetch(
    packed, blocks, first, count, KIND: tl.constexpr, BLOCK: tl.constexpr, OUTPUTS: tl.constexpr
):
    """Prefetch this program's first blocks of weights into L2, while earlier kernels end."""
    STORED: tl.constexpr = BLOCK if KIND == "float" else WORDS
    BYTES: tl.constexpr = OUTPUTS * STORED * packed.dtype.element_ty.primitive_bitwidth // 8
    for block in range(first, tl.minimum(first + count, blocks)):
        line = _first_lines(tl.program_id(1) * OUTPUTS, blocks) + block * PANEL
        overlap.prefetch(packed + line * STORED, BYTES)


@triton.jit
def _blocks_of(split, blocks, STARTS: tl.constexpr):
    """A split's first block and its end, with no load to wait for."""
    first, end = 0, blocks
    for i in tl.static_range(1, len(STARTS)):
        first = tl.where(split == i, STARTS[i], first)
        end = tl.where(split == i - 1, STARTS[i], end)
    return first, end


@triton.jit
def _zeros(operands):
    output, valid = operands[0], operands[1]
    return tl.full((output.shape[0], valid.shape[0]), 0, tl.float32)


@triton.jit
def _split(
    operands,
    split,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    RUN: tl.constexpr,
    STARTS: tl.constexpr,
):
    output, valid, inputs, columns, packed, scales, lines, blocks, output_scales = operands
    sums = _zeros(operands)
    first, end = _blocks_of(split, blocks, STARTS)
    for block in range(first, end):
        column = (block * BLOCK + tl.arange(0, BLOCK))[None, :]
        x = tl.load(inputs + column, valid[:, None] & (column < columns), 0.0)
        weights = _weights(packed, scales, lines + block * PANEL, KIND, BLOCK, GROUPS, RUN)
        sums = tl.dot(weights, x.T, sums, input_precision="ieee")
    if output_scales is not None:
        sums *= tl.load(output_scales + output)[:, None]
    return sums


@triton.jit
def _splits_in_turn(
    operands,
    first,
    COUNT: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    RUN: tl.constexpr,
    STARTS: tl.constexpr,
):
    """The sum of COUNT splits, in pairs. A large tile's waiting sums spill between splits."""
    if COUNT == 1:
        sums = _split(operands, first, KIND, BLOCK, GROUPS, RUN, STARTS)
    else:
        sums = _zeros(operands)
        for half in range(first, first + COUNT, COUNT // 2):
            sums += _splits_in_turn(operands, half, COUNT // 2, KIND, BLOCK, GROUPS, RUN, STARTS)
    return sums


@triton.jit(do_not_specialize=["rows"])
def sum_splits(
    partials,
    addend,
    bias,
    residual,
    out,
    rounded,
    rows,
    stride,
    width,
    SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    """Add up what `matmul` has left in `partials`, as it would have done itself."""
    overlap.begin()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    first, valid = partials + row[:, None] * stride + output[None, :], row < rows
    sums = _in_pairs(first, rows.to(tl.int64) * stride, valid[:, None], SPLITS)
    _epilogue(sums, row, valid, addend, bias, residual, out, rounded, width, ACTIVATION, GATED)


@triton.jit
def _in_pairs(first, distance, mask, COUNT: tl.constexpr):
    if COUNT == 1:
        sums = tl.load(first, mask, 0.0)
    else:
        sums = _in_pairs(first, distance, mask, COUNT // 2)
        sums += _in_pairs(first + COUNT // 2 * distance, distance, mask, COUNT // 2)
    return sums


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
    _epilogue(value, row, row < rows, None, None, residual, out, None, width, None, False)
