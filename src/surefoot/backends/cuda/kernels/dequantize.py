"""Turns quantized weights into floats, in registers, two weights per instruction.

A "pair" is a 32-bit word that holds two 16-bit floats: bfloat16 if the matmul's inputs are, and
otherwise float16. Converting integers is slow, so an integer is put into the mantissa of a power of
two instead. A weight is then `(that float + offset) * scale`, and only the product is rounded.
`surefoot.backends.cuda.matrix` stores each group's offset and scale side by side.
"""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels.overlap import INTERPRETED


@triton.jit
def dequantized(
    words, groups, KIND: tl.constexpr, BLOCK: tl.constexpr, GROUPS: tl.constexpr, RUN: tl.constexpr
):
    """`words[outputs]` is one block of columns, and `groups[outputs]` points to its scales."""
    dtype: tl.constexpr = groups.dtype.element_ty
    half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    pairs = _as_floats(_in_column_order(words, KIND, BLOCK, RUN), KIND, half)

    if INTERPRETED or dtype == tl.float32:
        both = tl.load(groups[:, None] + tl.arange(0, 2 * GROUPS)[None, :]).to(tl.float32)
        offsets, scales = both.reshape(words.shape[0], GROUPS, 2).split()
        steps = _halves(pairs, half).to(tl.float32) + _repeated(offsets, BLOCK)
        values = (steps * _repeated(scales, BLOCK)).to(dtype)
    else:
        both = groups.to(tl.pointer_type(tl.int32))[:, None] + tl.arange(0, GROUPS)[None, :]
        both = _repeated(tl.load(both), BLOCK // 2)
        if KIND != "fp8":
            pairs = _ptx(_fma("one", "{low, low}", half), pairs, both)
        values = _halves(_ptx(_fma("{high, high}", "zero", half), pairs, both), half)
    return values


@triton.jit
def dequantized_fp4(
    words, scales, lines, BLOCK: tl.constexpr, GROUPS: tl.constexpr, RUN: tl.constexpr
):
    """A scale is one byte: the five exponent bits of a float16, and three of its mantissa.

    The products are exact, but for a power of two in each output's scale.
    """
    dtype: tl.constexpr = scales.dtype.element_ty
    half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    pairs = _as_floats(_in_column_order(words, "fp4", BLOCK, RUN), "fp4", half)

    at = lines[:, None] * (GROUPS // 4) + tl.arange(0, GROUPS // 4)[None, :]
    octets = tl.load(scales.to(tl.pointer_type(tl.int32)) + at)
    octets = tl.join(octets, octets >> 16)
    octets = tl.join(octets, octets >> 8).reshape(words.shape[0], GROUPS) & 0xFF
    # In the high half. A bfloat16 scale is 2^112 times as large, and its values as much smaller.
    high = _repeated(octets << 20 | 0x70000000 if half == tl.bfloat16 else octets << 23, BLOCK // 2)

    if INTERPRETED or dtype == tl.float32:
        factors = _halves(high | high >> 16, half).to(tl.float32)
        values = (_halves(pairs, half).to(tl.float32) * factors).to(dtype)
    else:
        values = _halves(_ptx(_fma("{high, high}", "zero", half), pairs, high), half)
    return values


@triton.jit
def _in_column_order(words, KIND: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr):
    """A word for each two columns. fp8 is at the top of its halves, and the rest at the bottom."""
    OUTPUTS: tl.constexpr = words.shape[0]
    # Through joins, unlike a tensor of shifts, Triton loads the words into the right threads.
    words = tl.join(words << 8, words) if KIND == "fp8" else tl.join(words, words >> 8)
    if KIND == "int4" or KIND == "fp4":
        words = tl.join(words, words >> 4)
    words = words.reshape(OUTPUTS, 4, BLOCK // (4 * RUN), RUN // 2).permute(0, 2, 1, 3)
    return words.reshape(OUTPUTS, BLOCK // 2)


@triton.jit
def _as_floats(words, KIND: tl.constexpr, half: tl.constexpr):
    """Pairs that are exact, but for the offset and a power of two in the scale."""
    BFLOAT: tl.constexpr = half == tl.bfloat16
    BASE: tl.constexpr = 0x43004300 if BFLOAT else 0x64006400  # 128 or 1024: a last bit is 1.
    SIGNS: tl.constexpr = 0x80008000 - 2**32
    if KIND == "fp8":
        rest = words >> 4 & 0x07F007F0 if BFLOAT else words >> 1 & 0x3F803F80
        pairs = _and_xor(words, SIGNS, rest)
    elif KIND == "fp4":
        rest = words << 6 & 0x01C001C0 if BFLOAT else words << 9 & 0x0E000E00
        pairs = words << 12 & SIGNS | rest
    elif KIND == "int4":
        pairs = _and_xor(words, 0x000F000F, BASE)
    elif not BFLOAT:
        pairs = _and_xor(words, 0x00FF00FF, BASE)
    else:
        # The mantissa takes only seven bits. The eighth picks -256 or -128, for the byte less 128.
        low = _and_xor(words, 0x007F007F, BASE)
        pairs = _add_bfloat_pairs(low, _and_xor(words, 0x00800080, SIGNS + BASE + 0x00800080))
    return pairs


@triton.jit
def _halves(pairs, half: tl.constexpr):
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return halves.reshape(pairs.shape[0], 2 * pairs.shape[1]).to(half, bitcast=True)


@triton.jit
def _repeated(values, WIDTH: tl.constexpr):
    """Each group's value, for each of its columns."""
    OUTPUTS: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = values.shape[1]
    if GROUPS > 1:
        values = values[:, :, None].broadcast_to(OUTPUTS, GROUPS, WIDTH // GROUPS)
        values = values.reshape(OUTPUTS, WIDTH)
    return values


# Written in Triton's own operations, the following get split into halves and put together again,
# which takes as many instructions as the pairs save. The interpreter runs no PTX.


@triton.jit
def _and_xor(x, MASK: tl.constexpr, y):
    if INTERPRETED:
        result = x & MASK ^ y
    else:
        code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, (0xF0 & 0xCC) ^ 0xAA;"
        result = tl.inline_asm_elementwise(code, "=r,r,r,r", [x, MASK, y], tl.int32, True, 1)
    return result


@triton.jit
def _add_bfloat_pairs(x, y):
    """The sums must be exact."""
    if INTERPRETED:
        low = (x << 16).to(tl.float32, bitcast=True) + (y << 16).to(tl.float32, bitcast=True)
        high = (x & -65536).to(tl.float32, bitcast=True) + (y & -65536).to(tl.float32, bitcast=True)
        result = high.to(tl.int32, bitcast=True) | low.to(tl.int32, bitcast=True) >> 16 & 0xFFFF
    else:
        result = _ptx(_fma("one", "$2", tl.bfloat16), x, y)
    return result


@triton.jit
def _ptx(CODE: tl.constexpr, x, y):
    return tl.inline_asm_elementwise(CODE, "=r,r,r", [x, y], tl.int32, True, 1)


@triton.constexpr_function
def _fma(b, c, half):
    """PTX for `$1 * b + c` on pairs: Ampere has no other arithmetic for those of bfloat16.

    `low` and `high` are the halves of $2. Adding `zero`, which is negative, changes no bit.
    """
    name, one = ("bf16x2", 0x3F803F80) if half == tl.bfloat16 else ("f16x2", 0x3C003C00)
    return (
        "{ .reg .b16 low, high; .reg .b32 one, zero, b, c; mov.b32 {low, high}, $2;"
        f" mov.b32 one, {one}; mov.b32 zero, 0x80008000; mov.b32 b, {b}; mov.b32 c, {c};"
        f" fma.rn.{name} $0, $1, b, c; }}"
    )
