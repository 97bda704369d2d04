"""GPTQ, as AutoGPTQ and GPTQModel write it: values packed along the inputs, zeros along outputs."""

from typing import Any, Literal

import msgspec
from torch import Tensor

from surefoot.backends.weights import Quantized
from surefoot.checkpoints.formats.module import (
    INDICES,
    Module,
    fields,
    integer_kind,
    word_count,
)
from surefoot.checkpoints.formats.settings import read_settings
from surefoot.checkpoints.region import tiles


class _Override(msgspec.Struct):
    group_size: int = -1


class _Settings(msgspec.Struct):
    bits: int
    group_size: int = -1
    desc_act: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None  # A later name for the same.
    dynamic: dict[str, _Override | bool] | None = None
    meta: dict[str, Any] | None = None
    pack_dtype: Literal["int32"] | None = None
    data_type: Literal["int"] | None = None  # AutoRound's.
    rotation: str | None = None


class Gptq:
    def __init__(self, raw: dict[str, Any]) -> None:
        settings = read_settings(raw, _Settings)
        if settings.bits not in (4, 8):
            raise ValueError(f"weights must have 4 or 8 bits, not {settings.bits}")
        if settings.rotation:
            raise ValueError(f"the weights need the {settings.rotation!r} rotation at run time")
        self.bits = settings.bits
        self._act_order = settings.desc_act
        self._v2 = (settings.checkpoint_format or settings.format) == "gptq_v2"
        self._by_gptqmodel = "gptqmodel" in str((settings.meta or {}).get("quantizer"))
        overrides = [o for o in (settings.dynamic or {}).values() if isinstance(o, _Override)]
        self._group_sizes = [settings.group_size, *(override.group_size for override in overrides)]

    def unpack(self, module: Module) -> Quantized | None:
        if not module.has("qweight"):
            return None
        outputs, inputs = module.outputs, module.inputs
        bits, count = module.bits("qweight", axis=0), module.shape("scales")[0]
        rows, (stored, columns) = module.region.rows, tiles(module.region.columns, 32 // bits)
        words = module.words("qweight", word_count(inputs, bits), outputs, only=(stored, rows))
        values = fields(words.T, bits)[:, columns]
        zeros = self._zeros(module.words("qzeros", count, word_count(outputs, bits)), bits)
        scales = module.read("scales", [count, outputs])
        if (self._act_order and count > 1) or _has_g_idx(module):
            groups = module.stored_groups("g_idx", count)
        else:
            groups = module.groups("scales", inputs, count, self._group_sizes)
        return module.assemble(integer_kind(bits), values, scales.T, zeros.T[:outputs], groups)

    def _zeros(self, words: Tensor, bits: int) -> Tensor:
        """The first version of the format stores each zero point less one."""
        if self._v2:
            return fields(words, bits)
        if self._by_gptqmodel:
            # It subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
            return fields(words + (0x11111111 if bits == 4 else 0x01010101), bits)
        return fields(words, bits).add(1).bitwise_and(2**bits - 1)


def _has_g_idx(module: Module) -> bool:
    """Some exporters without act-order store it, but leave it all zero."""
    return module.has("g_idx") and bool(module.read("g_idx", [module.inputs], INDICES).any())
