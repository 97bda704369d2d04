"""fp8 weights as NVIDIA's ModelOpt exports them, with a scale per matrix, row or block."""

from typing import Any

import msgspec

from surefoot.backends.weights import Quantized
from surefoot.checkpoints.formats.bytewise import unpack_bytes
from surefoot.checkpoints.formats.module import Module
from surefoot.checkpoints.formats.settings import read_settings

_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")


class _Settings(msgspec.Struct):
    quant_algo: str | None = None  # None if only the KV cache was calibrated.
    weight_block_size: tuple[int, int] | None = None
    config_groups: dict[str, Any] | None = None  # Repeats `quant_algo` for other engines.


class ModelOpt:
    bits = 8

    def __init__(self, raw: dict[str, Any]) -> None:
        nested = raw.get("quantization")  # As in hf_quant_config.json.
        raw = nested if isinstance(nested, dict) else raw
        if str(algorithm := raw.get("quant_algo") or "FP8").upper() not in _ALGORITHMS:
            raise ValueError(f"quant_algo is {algorithm!r}, not one of {', '.join(_ALGORITHMS)}")
        self._block_size = read_settings(raw, _Settings).weight_block_size or (128, 128)

    def unpack(self, module: Module) -> Quantized | None:
        for part in ("weight_scale", "weight_scale_inv"):
            if module.has(part):
                return unpack_bytes(module, part, [self._block_size])
        return None
