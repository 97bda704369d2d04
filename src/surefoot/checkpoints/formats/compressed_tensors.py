"""compressed-tensors, as llm-compressor writes it: packed int4 and int8, plain int8, and fp8."""

from typing import Any

import msgspec
import torch

from surefoot.backends.weights import Quantized
from surefoot.checkpoints.formats.bytewise import unpack_bytes
from surefoot.checkpoints.formats.module import Module, fields, integer_kind, word_count
from surefoot.checkpoints.window import tiles

_LAYOUTS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
)


class _Scheme(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None


class _Group(msgspec.Struct):
    weights: _Scheme | None = None
    format: str | None = None


class _Settings(msgspec.Struct):
    format: str = "dense"
    config_groups: dict[str, _Group] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


class CompressedTensors:
    def __init__(self, raw: dict[str, Any]) -> None:
        settings = msgspec.convert(raw, _Settings)
        groups = list((settings.config_groups or {}).values())
        schemes = [group.weights for group in groups if group.weights]
        sparsity = (settings.sparsity_config or {}).get("format")
        for layout in filter(None, [settings.format, sparsity, *(g.format for g in groups)]):
            if layout not in _LAYOUTS:
                raise ValueError(f"the format is {layout!r}, not one of {', '.join(_LAYOUTS)}")
        for scheme in schemes:
            if (scheme.type, scheme.num_bits) not in (("int", 4), ("int", 8), ("float", 8)):
                raise ValueError(
                    f"weights must be int4, int8 or float8, not {scheme.type}{scheme.num_bits}"
                )
        if settings.transform_config:
            raise ValueError("the weights need the rotations in transform_config")
        self.bits = min((scheme.num_bits for scheme in schemes), default=8)
        self._block_sizes = [s.block_structure or (1, s.group_size or -1) for s in schemes]

    def unpack(self, module: Module) -> Quantized | None:
        if module.has("weight_packed"):
            return self._unpack_words(module)
        if module.has("weight_scale"):
            return unpack_bytes(module, "weight_scale", self._block_sizes)
        return None

    def _unpack_words(self, module: Module) -> Quantized:
        outputs, inputs = module.outputs, module.inputs
        if module.has("weight_shape"):
            shape = module.read("weight_shape", [2], [torch.int64, torch.int32]).tolist()
            if shape != [outputs, inputs]:
                raise module.error(
                    "weight_shape", f"is {shape}, but config.json implies {[outputs, inputs]}"
                )
        bits = module.bits("weight_packed", axis=1)
        rows, (stored, columns) = module.window.rows, tiles(module.window.columns, 32 // bits)
        size = outputs, word_count(inputs, bits)
        values = fields(module.words("weight_packed", *size, only=(rows, stored)), bits)[:, columns]

        scales = module.read("weight_scale", None)
        if scales.numel() == 1:
            scales = scales.reshape(1, 1).expand(outputs, 1)
        elif module.shape("weight_scale")[0] != outputs:
            raise module.error("weight_scale", f"must have a row for each of {outputs} outputs")
        count = scales.shape[1]

        zeros = None
        if module.has("weight_zero_point"):
            words = module.words("weight_zero_point", word_count(outputs, bits), count)
            zeros = fields(words.T, bits).T[:outputs]
        if module.has("weight_g_idx"):
            groups = module.stored_groups("weight_g_idx", count)
        else:
            groups = module.groups("weight_scale", inputs, count, (s[1] for s in self._block_sizes))
        return module.assemble(integer_kind(bits), values, scales, zeros, groups)
