"""fp8 and fp4 weights as NVIDIA's ModelOpt exports them. The format may differ by module."""

from typing import Any

import msgspec
import torch

from surefoot.backends.weights import Quantized
from surefoot.checkpoints.formats.bytewise import unpack_bytes
from surefoot.checkpoints.formats.fp4 import unpack_fp4
from surefoot.checkpoints.formats.module import Module
from surefoot.checkpoints.formats.settings import read_settings

# The bits of each algorithm's weights.
_BITS = dict.fromkeys(["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"], 8)
_BITS |= dict.fromkeys(["NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"], 4)
_BITS |= dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], 4)
_MXFP8_BLOCK = 1, 32


class _Settings(msgspec.Struct):
    quant_algo: str | None = None  # None if only the KV cache was calibrated.
    weight_block_size: tuple[int, int] | None = None
    config_groups: dict[str, Any] | None = None  # Repeats `quant_algo` for other engines.
    quantized_layers: dict[str, dict[str, Any]] | None = None  # For "MIXED_PRECISION".


class ModelOpt:
    def __init__(self, raw: dict[str, Any]) -> None:
        nested = raw.get("quantization")  # As in hf_quant_config.json.
        raw = nested if isinstance(nested, dict) else raw
        mixed = _algorithm(raw) == "MIXED_PRECISION"
        self.bits = 8 if mixed else _bits(raw)
        settings = read_settings(raw, _Settings)
        for layer in (settings.quantized_layers or {}).values():
            self.bits = min(self.bits, _bits(layer))
            read_settings(layer, _Settings)
        self._block_sizes = [settings.weight_block_size or (128, 128), _MXFP8_BLOCK]

    def unpack(self, module: Module) -> Quantized | None:
        if module.holds("weight", torch.uint8):
            return unpack_fp4(module, "weight", "weight_scale_2")
        for part in ("weight_scale", "weight_scale_inv"):
            if module.has(part):
                return unpack_bytes(module, part, self._block_sizes)
        return None


def _algorithm(raw: dict[str, Any]) -> str:
    return str(raw.get("quant_algo") or "FP8").upper()


def _bits(raw: dict[str, Any]) -> int:
    if (algorithm := _algorithm(raw)) not in _BITS:
        raise ValueError(f"quant_algo is {algorithm!r}, not one of {', '.join(_BITS)}")
    return _BITS[algorithm]
