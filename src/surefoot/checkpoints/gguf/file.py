"""Reads a GGUF model's tensors, or a rank's part of them, by their names in transformers."""

import functools
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.backends.weights import Quantized
from surefoot.checkpoints.gguf.blocks import TYPES, with_columns
from surefoot.checkpoints.gguf.config import model_config
from surefoot.checkpoints.gguf.header import Header, Stored
from surefoot.checkpoints.gguf.views import View, views
from surefoot.checkpoints.region import Part, Region, Selection, pick, tiles, within
from surefoot.core.errors import CheckpointError

logger = logging.getLogger(__name__)

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufFile:
    """All parts of the model whose first file is `path`."""

    def __init__(self, path: Path) -> None:
        header = Header(path)
        config = model_config(header)
        try:
            self._views = views(header, config)
        except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{path} is damaged: its metadata does not fit its tensors ({error})."
            ) from error
        self.path, self.names = path, list(self._views)
        _log_widened_types(header)

    def stored(self, name: str) -> Stored:
        return self._views[name].stored

    def shape(self, name: str) -> list[int]:
        view = self._views[name]
        return list(view.shape[::-1] if view.transposed else view.shape)

    def nbytes(self, name: str) -> int:
        view = self._views[name]
        return view.stored.nbytes * math.prod(view.shape) // math.prod(view.stored.shape)

    def dtype(self, name: str) -> torch.dtype | None:
        return _FLOATS.get(self._views[name].stored.type.name)

    def read(self, name: str, part: Part) -> Tensor:
        """As floats, whatever the type."""
        view = self._views[name]
        if _is_plain_matrix(view) and not view.transposed:
            return _floats(view, _narrowed(view, *part))
        values = _floats(view, view.region).float()
        values = (view.then(values) if view.then else values).reshape(view.shape)
        if len(view.shape) != 2 and not values.isfinite().all():
            raise view.stored.error("is damaged: some of its values are not finite")
        picked: Tensor = pick(values.T if view.transposed else values, part).contiguous()
        return picked

    def quantized(self, name: str, shape: tuple[int, int], region: Region) -> Quantized | None:
        """None if the matrix can be read only as floats, or if that is to report its shape."""
        view = self._views[name]
        kind = view.stored.type.name
        if kind not in TYPES or not _is_plain_matrix(view) or view.shape != shape:
            return None
        if view.scale and kind != "NVFP4":
            return None
        region = _narrowed(view, *region)
        blocks, columns = _blocks(view.stored, region)
        weight = TYPES[kind].unpack(torch.from_numpy(blocks))
        for scales in (weight.scales, weight.super_scales, weight.super_mins):
            if scales is not None and not scales.float().isfinite().all():
                raise view.stored.error("is damaged: some of its scales are not finite")
        if kind == "NVFP4":
            weight = replace(weight, output_scales=_factors(view, region.rows))
        if (own := with_columns(weight, columns)) is None:
            _warn_once(
                f"{self.path} has {kind} matrices whose groups of 32 inputs cannot be kept whole, "
                "at this size of heads. Those are kept as floats."
            )
        return own


def _is_plain_matrix(view: View) -> bool:
    return len(view.shape) == 2 and view.then is None


def _narrowed(view: View, *part: Any) -> Region:
    own = [within(whole, selection) for whole, selection in zip(view.region, part, strict=False)]
    return Region(*own, *view.region[len(own) :])


def _blocks(stored: Stored, region: Region) -> tuple[Any, Selection]:
    """A copy of the blocks that hold a region, and where its columns lie in them."""
    needed, columns = tiles(region.columns, stored.block_size)
    part = [each.numpy() if isinstance(each, Tensor) else each for each in (region.rows, needed)]
    return np.array(pick(stored.blocks(), part), order="C"), columns


def _floats(view: View, region: Region) -> Tensor:
    blocks, columns = _blocks(view.stored, region)
    if dtype := _FLOATS.get(view.stored.type.name):
        values = torch.from_numpy(blocks).view(dtype).flatten(1)
    else:
        values = torch.from_numpy(view.stored.floats(blocks))
    values = values[:, columns].contiguous()
    return values * _factors(view, region.rows)[:, None] if view.scale else values


def _factors(view: View, rows: Selection) -> Tensor:
    height = math.prod(view.stored.shape[:-1])
    factors = torch.from_numpy(view.scale.floats()).flatten() if view.scale else torch.ones(1)
    return factors[torch.arange(height)[rows] * len(factors) // height]


def _log_widened_types(header: Header) -> None:
    """The types without a kernel of their own take more memory than in the file."""
    kinds, stored, loaded = set(), 0, 0.0
    for tensor in header.tensors.values():
        kind = tensor.type.name
        bits = TYPES[kind].widened_bits if kind in TYPES else 16
        if kind not in _FLOATS and bits:
            kinds.add(kind)
            stored, loaded = stored + tensor.nbytes, loaded + math.prod(tensor.shape) * bits / 8
    if not kinds:
        return
    message = (
        f"{header.path} has tensors of type {', '.join(sorted(kinds))}, which are widened at load: "
        f"their {stored / 2**20:,.0f} MiB take {loaded / 2**20:,.0f} MiB of memory."
    )
    if floats := sorted(kinds - TYPES.keys()):
        message += f" {', '.join(floats)} becomes 16-bit floats, which --quantization shrinks."
    _warn_once(message)


@functools.cache
def _warn_once(message: str) -> None:
    """A file is opened again for its MTP head, and the same cause can hit every layer."""
    logger.warning("%s", message)
