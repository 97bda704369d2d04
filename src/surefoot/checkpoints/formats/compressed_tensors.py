"""compressed-tensors, as llm-compressor writes it: int4 and int8, packed or not, fp8 and fp4."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from surefoot.backends.weights import Quantized
from surefoot.checkpoints.formats.bytewise import unpack_bytes
from surefoot.checkpoints.formats.fp4 import unpack_fp4
from surefoot.checkpoints.formats.module import Module, fields, integer_kind, word_count
from surefoot.checkpoints.formats.settings import read_settings
from surefoot.checkpoints.region import tiles

_LAYOUTS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
)


class _Scheme(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None


class _Group(msgspec.Struct):
    weights: dict[str, Any] | None = None
    format: str | None = None


class _Settings(msgspec.Struct):
    format: str = "dense"
    config_groups: dict[str, dict[str, Any]] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


class CompressedTensors:
    def __init__(self, raw: dict[str, Any]) -> None:
        settings = read_settings(raw, _Settings)
        groups = [read_settings(group, _Group) for group in (settings.config_groups or {}).values()]
        schemes = [read_settings(group.weights, _Scheme) for group in groups if group.weights]
        sparsity = (settings.sparsity_config or {}).get("format")
        for layout in filter(None, [settings.format, sparsity, *(g.format for g in groups)]):
            if layout not in _LAYOUTS:
                raise ValueError(f"the format is {layout!r}, not one of {', '.join(_LAYOUTS)}")
        for scheme in schemes:
            if scheme.type not in ("int", "float") or scheme.num_bits not in (4, 8):
                raise ValueError(
                    "weights must be int4, int8, float4 or float8, "
                    f"not {scheme.type}{scheme.num_bits}"
                )
        if settings.transform_config:
            raise ValueError("the weights need the rotations in transform_config")
        self.bits = min((scheme.num_bits for scheme in schemes), default=8)
        self._block_sizes = [s.block_structure or (1, s.group_size or -1) for s in schemes]

    def unpack(self, module: Module) -> Quantized | None:
        if module.holds("weight_packed", torch.uint8):
            return unpack_fp4(module, "weight_packed", "weight_global_scale", divides=True)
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
        rows, (stored, columns) = module.region.rows, tiles(module.region.columns, 32 // bits)
        size = outputs, word_count(inputs, bits)
        values = fields(module.words("weight_packed", *size, only=(rows, stored)), bits)[:, columns]

        scales = module.read("weight_scale", None)
        if scales.numel() == 1:
            scales = scales.reshape(1, 1).expand(outputs, 1)
        elif module.shape("weight_scale")[0] != outputs:
            raise module.error("weight_scale", f"must have a row for each of {outputs} outputs")
        count = scales.shape[1]

        zeros = _zeros(module, bits, count) if module.has("weight_zero_point") else None
        if module.has("weight_g_idx"):
            groups = module.stored_groups("weight_g_idx", count)
        else:
            groups = module.groups("weight_scale", inputs, count, (s[1] for s in self._block_sizes))
        return module.assemble(integer_kind(bits), values, scales, zeros, groups)


def _zeros(module: Module, bits: int, count: int) -> Tensor:
    """The zero points, unsigned, as `[outputs, count]`."""
    part, outputs, middle = "weight_zero_point", module.outputs, 2 ** (bits - 1)
    stored = module.read(part, None, [torch.int32, torch.int8])
    if stored.dtype == torch.int32:
        return fields(module.words(part, word_count(outputs, bits), count).T, bits).T[:outputs]
    # They are signed and unpacked up to version 0.9.3, and since then if the matrix has only one.
    if stored.numel() == count == 1:
        signed = stored.reshape(1, 1).expand(outputs, 1).int()
    else:
        signed = module.read(part, [outputs, count], [torch.int8]).int()
    if signed.min() < -middle or signed.max() >= middle:
        raise module.error(part, f"has values that do not fit {bits} bits")
    return signed.add(middle).to(torch.uint8)
