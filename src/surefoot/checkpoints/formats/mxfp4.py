"""MXFP4 as gpt-oss is published: the experts alone, stacked, with 16 bytes for each group."""

from typing import Any

import msgspec
import torch

from surefoot.backends.weights import FP4_GROUP_SIZES, Quantized
from surefoot.checkpoints.formats.fp4 import with_scales
from surefoot.checkpoints.formats.module import Module, fields
from surefoot.checkpoints.formats.settings import read_settings
from surefoot.checkpoints.region import tiles

_GROUP_SIZE = FP4_GROUP_SIZES["mxfp4"]


class _Settings(msgspec.Struct):
    pass


class Mxfp4:
    bits = 4

    def __init__(self, raw: dict[str, Any]) -> None:
        read_settings(raw, _Settings)

    def unpack(self, module: Module) -> Quantized | None:
        if not module.has("weight_blocks"):
            return None
        shape = module.outputs, -(-module.inputs // _GROUP_SIZE), _GROUP_SIZE // 2
        rows, (stored, columns) = module.region.rows, tiles(module.region.columns, _GROUP_SIZE)
        blocks = module.read("weight_blocks", shape, [torch.uint8], only=(rows, stored))
        values = fields(blocks.flatten(1), 4)[:, columns]
        return with_scales(module, "mxfp4", values, "weight_scales")
