"""fp8 weights with a scale per block, as DeepSeek and Qwen publish them, or per matrix."""

from typing import Any

import msgspec

from surefoot.backends.weights import Quantized
from surefoot.checkpoints.formats.bytewise import unpack_bytes
from surefoot.checkpoints.formats.module import Module


class _Settings(msgspec.Struct):
    weight_block_size: tuple[int, int] | None = None


class Fp8:
    bits = 8

    def __init__(self, raw: dict[str, Any]) -> None:
        block = msgspec.convert(raw, _Settings).weight_block_size
        self._block_sizes = [block] if block else []

    def unpack(self, module: Module) -> Quantized | None:
        for part in ("weight_scale_inv", "weight_scale"):  # Despite the names, both multiply.
            if module.has(part):
                return unpack_bytes(module, part, self._block_sizes)
        return None
