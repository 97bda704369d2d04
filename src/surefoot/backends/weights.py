"""Weights as a checkpoint hands them to a backend."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor


@dataclass(frozen=True)
class Quantized:
    """A matrix `[outputs, columns]`, one byte per value until a backend packs it.

    With `g = k // group_size`, weight `[n, k]` is `scales[n, g] * (values[n, k] - zeros[n, g])`
    for the integer kinds, and `scales[n, g] * e4m3(values[n, k])` for fp8.
    """

    kind: Literal["int4", "int8", "fp8"]
    values: Tensor  # uint8: 0 to 15, 0 to 255, or the bits of a float8_e4m3fn.
    scales: Tensor  # [outputs, groups], in any float dtype.
    group_size: int  # A multiple of 32, or the number of columns. The last group may be short.
    zeros: Tensor | None = None  # uint8 [outputs, groups]. None stands for 8 or 128.
    # int32 [columns]: column k multiplies input `order[k]`. It may repeat or leave out inputs.
    order: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]


# A float weight is `[outputs, inputs]`, in any float dtype; the backend rounds it to its own.
Weight = Tensor | Quantized
