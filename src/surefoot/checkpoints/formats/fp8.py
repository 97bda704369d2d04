"""fp8 weights with a scale per matrix, row or block, as DeepSeek, Qwen and GPTQModel write them."""

from typing import Any, Literal

import msgspec

from surefoot.backends.weights import Quantized
from surefoot.checkpoints.formats.bytewise import unpack_bytes
from surefoot.checkpoints.formats.module import Module
from surefoot.checkpoints.formats.settings import read_settings


class _Settings(msgspec.Struct):
    weight_block_size: tuple[int, int] | None = None
    # Despite its name, `weight_scale_inv` multiplies, except in GPTQModel's "inverse" files.
    weight_scale_semantics: Literal["inverse", "multiplier"] | None = None
    scale_fmt: Literal["float", "ue8m0"] | None = None  # "ue8m0": each scale is a power of two.
    expert_dtype: Literal["fp8"] | None = None
    pack_dtype: str | None = None  # GPTQModel writes it, although nothing is packed.


class Fp8:
    bits = 8

    def __init__(self, raw: dict[str, Any]) -> None:
        settings = read_settings(raw, _Settings)
        self._block_sizes = [settings.weight_block_size] if settings.weight_block_size else []
        self._divides = settings.weight_scale_semantics == "inverse"

    def unpack(self, module: Module) -> Quantized | None:
        if module.has("weight_scale_inv"):
            return unpack_bytes(module, "weight_scale_inv", self._block_sizes, self._divides)
        if module.has("weight_scale"):
            return unpack_bytes(module, "weight_scale", self._block_sizes)
        return None
