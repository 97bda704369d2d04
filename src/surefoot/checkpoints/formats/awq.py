"""AWQ in its GEMM layout: values and zeros are packed along the outputs, even ones first."""

from typing import Any, Literal

import msgspec
from torch import Tensor

from surefoot.backends.weights import Quantized
from surefoot.checkpoints.formats.module import Module, fields, word_count
from surefoot.checkpoints.formats.settings import read_settings
from surefoot.checkpoints.region import tiles


class _Settings(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    version: str | None = None
    format: str | None = None
    pack_dtype: Literal["int32"] | None = None
    w_bit: int | None = None  # AutoAWQ's own names for the first two.
    q_group_size: int | None = None


class Awq:
    bits = 4

    def __init__(self, raw: dict[str, Any]) -> None:
        settings = read_settings(raw, _Settings)
        if (bits := settings.w_bit or settings.bits) != 4:
            raise ValueError(f"weights must have 4 bits, not {bits}")
        if (version := settings.version or settings.format or "gemm").lower() != "gemm":
            raise ValueError(f"the version must be 'gemm', not {version!r}")
        self._group_size = settings.q_group_size or settings.group_size

    def unpack(self, module: Module) -> Quantized | None:
        if not module.has("qweight"):
            return None
        outputs, inputs, count = module.outputs, module.inputs, module.shape("scales")[0]
        (stored, rows), columns = tiles(module.region.rows, 8), module.region.columns
        words = module.words("qweight", inputs, word_count(outputs, 4), only=(columns, stored))
        zeros = _by_output(module.words("qzeros", count, word_count(outputs, 4)))
        scales = module.read("scales", [count, outputs]).T
        groups = module.groups("scales", inputs, count, [self._group_size])
        return module.assemble("int4", _by_output(words)[rows], scales, zeros[:outputs], groups)


def _by_output(words: Tensor) -> Tensor:
    return fields(words, 4).reshape(len(words), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)
