"""Weights as a checkpoint hands them to a backend."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

Kind = Literal["int4", "int8", "fp8", "mxfp4", "nvfp4"]
FP4_GROUP_SIZES = {"mxfp4": 32, "nvfp4": 16}


@dataclass(frozen=True)
class Quantized:
    """A matrix `[outputs, columns]`, one byte per value until a backend packs it.

    With `g = k // group_size`, weight `[n, k]` is `scales[n, g] * (values[n, k] - zeros[n, g])`
    for the integer kinds, `scales[n, g] * e4m3(values[n, k])` for fp8, and
    `scales[n, g] * e2m1(values[n, k])` for fp4.
    """

    kind: Kind
    values: Tensor  # uint8: 0 to 15, 0 to 255, or the bits of an e4m3 or an e2m1 number.
    # [outputs, groups]: float8_e8m0fnu for mxfp4, float8_e4m3fn and not negative for nvfp4, and
    # otherwise any float dtype of 16 or 32 bits.
    scales: Tensor
    # For fp4 it is fixed, and otherwise a multiple of 32 or the number of columns. The last group
    # may be short.
    group_size: int
    zeros: Tensor | None = None  # uint8 [outputs, groups]. None stands for 8 or 128.
    # int32 [columns]: column k multiplies input `order[k]`. It may repeat or leave out inputs.
    order: Tensor | None = None
    output_scales: Tensor | None = None  # float32 [outputs], for nvfp4 alone: a second factor.

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def bits(self) -> int:
        return 8 if self.kind in ("int8", "fp8") else 4


# A float weight is `[outputs, inputs]`, in any float dtype; the backend rounds it to its own.
Weight = Tensor | Quantized


class LowRank(NamedTuple):
    """What a LoRA adapter adds to a weight: `b @ a`. The backend rounds both to its precision."""

    a: Tensor  # [rank, inputs]. The inputs are in their own order, whatever the weight's.
    b: Tensor  # [outputs, rank]
