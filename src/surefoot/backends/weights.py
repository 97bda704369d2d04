"""Weights as a checkpoint hands them to a backend."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

Kind = Literal["int4", "int8", "fp8", "mxfp4", "nvfp4", "iq4", "q4_k", "q5_k", "q6_k"]
FP4_GROUP_SIZES = {"mxfp4": 32, "nvfp4": 16}
TWO_LEVEL_GROUP_SIZES = {"iq4": 32, "q4_k": 32, "q5_k": 32, "q6_k": 16}
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Quantized:
    """A matrix `[outputs, columns]`, one byte per value until a backend packs it.

    With `g = k // group_size`, weight `[n, k]` is `scales[n, g] * (values[n, k] - zeros[n, g])`
    for the integer kinds, `scales[n, g] * e4m3(values[n, k])` for fp8, and
    `scales[n, g] * e2m1(values[n, k])` for fp4.

    GGUF's kinds have two levels of scales, and columns in multiples of 32. With
    `s = k // super_size`, the weight is
    `super_scales[n, s] * scales[n, g] * level - super_mins[n, s] * mins[n, g]`. The level is the
    value itself in q4_k and q5_k, the value less 32 in q6_k, and `IQ4_LEVELS[value]` in iq4.
    """

    kind: Kind
    values: Tensor  # uint8: a number of `bits` bits, or the bits of an e4m3 or an e2m1 number.
    # [outputs, groups]: float8_e8m0fnu for mxfp4, float8_e4m3fn and not negative for nvfp4, int8
    # with two levels, and otherwise any float dtype of 16 or 32 bits.
    scales: Tensor
    # For fp4 and with two levels it is fixed, and otherwise a multiple of 32 or the number of
    # columns. The last group may be short.
    group_size: int
    zeros: Tensor | None = None  # uint8 [outputs, groups]. None stands for 8 or 128.
    # int32 [columns]: column k multiplies input `order[k]`. It may repeat or leave out inputs.
    order: Tensor | None = None
    output_scales: Tensor | None = None  # float32 [outputs], for nvfp4 alone: a second factor.

    super_size: int = 0  # A multiple of 32. The last super-group may be short.
    super_scales: Tensor | None = None  # float16 [outputs, super-groups]
    mins: Tensor | None = None  # Shaped and typed like the scales, for q4_k and q5_k alone.
    super_mins: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def bits(self) -> int:
        return {"int8": 8, "fp8": 8, "q5_k": 5, "q6_k": 6}.get(self.kind, 4)

    @property
    def packed_bytes(self) -> int:
        parts = [self.scales, self.zeros, self.output_scales]
        parts += [self.super_scales, self.mins, self.super_mins]
        others = sum(part.nbytes for part in parts if part is not None)
        return self.values.numel() * self.bits // 8 + others


# A float weight is `[outputs, inputs]`, in any float dtype; the backend rounds it to its own.
Weight = Tensor | Quantized


class LowRank(NamedTuple):
    """What a LoRA adapter adds to a weight: `b @ a`. The backend rounds both to its precision."""

    a: Tensor  # [rank, inputs]. The inputs are in their own order, whatever the weight's.
    b: Tensor  # [outputs, rank]
