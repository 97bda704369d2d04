"""GPTQ that was saved in the tile order of the Marlin GPU kernel: 4 bits, symmetric."""

from typing import Any, Literal

import msgspec

from surefoot.backends.weights import Quantized
from surefoot.checkpoints.formats.module import Module, fields
from surefoot.checkpoints.formats.settings import read_settings
from surefoot.checkpoints.region import Region, tiles


class _Settings(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    pack_dtype: Literal["int32"] | None = None


class Marlin:
    bits = 4

    def __init__(self, raw: dict[str, Any]) -> None:
        settings = read_settings(raw, _Settings)
        if settings.bits != 4:
            raise ValueError(f"weights must have 4 bits, not {settings.bits}")
        self._group_size = settings.group_size

    def unpack(self, module: Module) -> Quantized | None:
        if not module.has("B"):
            return None
        outputs, inputs = module.outputs, module.inputs
        if inputs % 16 or outputs % 64:
            raise module.error(
                "B", f"cannot hold the {outputs} x {inputs} that config.json implies"
            )

        # A tile is 16 inputs by 64 outputs. Its 1,024 nibbles interleave the digits of both.
        across, rows = tiles(module.region.rows, 64, stored_size=128)
        down, columns = tiles(module.region.columns, 16)
        nibbles = fields(module.words("B", inputs // 16, 2 * outputs, only=(down, across)), 4)
        digits = nibbles.reshape(len(nibbles), -1, 8, 4, 4, 2, 2, 2)
        values = digits.permute(1, 4, 6, 2, 0, 7, 3, 5).reshape(-1, 16 * len(nibbles))
        values = Region(rows, columns).of(values)

        count = module.shape("s")[0]
        run = (8, 8, 1) if count > 1 else (4, 4, 2)
        scales = module.read("s", [count, outputs]).reshape(-1, *run).transpose(1, 2)
        groups = module.groups("s", inputs, count, [self._group_size])
        return module.assemble("int4", values, scales.reshape(count, outputs).T, None, groups)
