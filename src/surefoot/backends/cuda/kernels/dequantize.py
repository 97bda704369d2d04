"""Turns quantized weights into floats, in registers, two weights per instruction.

A "pair" is a 32-bit word that holds two 16-bit floats: bfloat16 if the matmul's inputs are, and
otherwise float16. Converting integers is slow, so an integer is put into the mantissa of a power of
two instead. A weight is then `(that float + offset) * scale`, and only the product is rounded.
`surefoot.backends.cuda.matrix` stores each group's offset and scale side by side.
"""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels.overlap import INTERPRETED
from surefoot.backends.weights import IQ4_LEVELS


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
def dequantized_two_level(
    words,
    extras,
    lines,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    SUPERS: tl.constexpr,
    RUN: tl.constexpr,
):
    """GGUF's kinds. Their scales need float32, in which a weight is computed and then rounded.

    `words` has each weight's low four bits. A line of `extras` has, in whole words: the higher
    bits, a byte for each group's scale, the same for its min, and the float16 super-scales and
    super-mins.
    """
    OUTPUTS: tl.constexpr = words.shape[0]
    HIGH_BITS: tl.constexpr = 2 if KIND == "q6_k" else 1 if KIND == "q5_k" else 0
    GROUPS: tl.constexpr = BLOCK // (16 if KIND == "q6_k" else 32)
    TERMS: tl.constexpr = 2 if KIND == "q4_k" or KIND == "q5_k" else 1
    HIGH_WORDS: tl.constexpr = HIGH_BITS * BLOCK // 32
    LINE_WORDS: tl.constexpr = HIGH_WORDS + TERMS * GROUPS // 4 + (TERMS * SUPERS + 1) // 2
    line = extras.to(tl.pointer_type(tl.int32)) + lines[:, None] * LINE_WORDS

    pairs = _and_xor(_in_column_order(words, "int4", BLOCK, RUN), 0x000F000F, 0x64006400)
    if HIGH_BITS:  # A word's nibbles hold the bits for two or four neighbouring words.
        high = tl.load(line + tl.arange(0, HIGH_WORDS)[None, :])
        high = tl.join(high, high >> 2)
        if HIGH_BITS == 1:
            high = tl.join(high, high >> 1)
        high = _in_column_order(high.reshape(OUTPUTS, words.shape[1]), "int4", BLOCK, RUN)
        pairs = _and_xor(high << 4, 0x00300030 if HIGH_BITS == 2 else 0x00100010, pairs)
    if KIND == "iq4":
        pairs = _iq4_level(pairs) | _iq4_level(pairs >> 16) << 16 | 0x64006400
    ZERO: tl.constexpr = 1024 + (128 if KIND == "iq4" else 32 if KIND == "q6_k" else 0)
    steps = (_halves(pairs, tl.float16) - ZERO).to(tl.float32)

    group = tl.arange(0, GROUPS)[None, :]
    octets = (line + HIGH_WORDS).to(tl.pointer_type(tl.int8))
    supers = (octets + TERMS * GROUPS).to(tl.pointer_type(tl.float16)) + group * SUPERS // GROUPS
    scales = tl.load(octets + group).to(tl.float32) * tl.load(supers).to(tl.float32)
    if TERMS == 1:
        values = steps * _repeated(scales, BLOCK)
    else:  # The product is exact, so it need not be fused under the interpreter.
        mins = tl.load(octets + GROUPS + group).to(tl.float32)
        offsets = _repeated(mins * -tl.load(supers + SUPERS).to(tl.float32), BLOCK)
        values = tl.fma(steps, _repeated(scales, BLOCK), offsets)
    return values.to(extras.dtype.element_ty)


@triton.jit
def _iq4_level(nibbles):
    """What the lowest nibble of each word stands for, plus 128."""
    odd = nibbles & 4 != 0
    low = tl.where(odd, _iq4_word(1), _iq4_word(0))
    high = tl.where(odd, _iq4_word(3), _iq4_word(2))
    return tl.where(nibbles & 8 != 0, high, low) >> (nibbles & 3) * 8 & 0xFF


@triton.constexpr_function
def _iq4_word(index):
    octets = bytes(level + 128 for level in IQ4_LEVELS[4 * index : 4 * index + 4])
    return int.from_bytes(octets, "little", signed=True)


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
