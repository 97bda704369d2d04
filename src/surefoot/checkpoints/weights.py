"""A model's weights by name: from its files, whatever their format, or drawn at random."""

import logging
import zlib
from typing import Protocol

import torch
from torch import Tensor

from surefoot.backends.weights import Weight
from surefoot.checkpoints.checkpoint import Checkpoint
from surefoot.checkpoints.formats import declared_format, undeclared_format
from surefoot.checkpoints.formats.module import Module, StackedModule
from surefoot.checkpoints.region import Region, tiles
from surefoot.checkpoints.tensors import Tensors

logger = logging.getLogger(__name__)

# What exporters store besides weights: buffers, the scales of activations and KV, other encoders.
_IGNORED_ENDINGS = (
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    ".attn.bias",
    ".attn.masked_bias",
    ".attention.bias",
    ".attention.masked_bias",
    ".workspace",
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".output_scale",
    ".output_zero_point",
    "activation_scale",
    ".kv_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".q_zero_point",
    ".k_zero_point",
    ".v_zero_point",
)
_IGNORED_PARTS = {"vision_tower", "multi_modal_projector", "visual", "vision_embedder"}
_IGNORED_PARTS |= {"audio_tower", "embed_vision", "embed_audio", "vision_model", "connector"}

_STRIP = 256  # Columns of a random matrix.


class Weights(Protocol):
    def names(self) -> list[str]:
        """Of all stored tensors."""

    def has(self, name: str) -> bool:
        """Whether a tensor, or a module's matrix in any format, is stored under this name."""

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A float tensor."""

    def integers(self, name: str, size: int) -> Tensor:
        """A vector of integers or flags, as int64."""

    def stacked(
        self, name: str, shape: tuple[int, int, int], index: int, transposed: bool, region: Region
    ) -> Weight:
        """One matrix of a tensor `[count, outputs, inputs]`. `transposed` is as in `matrix`."""

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        transposed: bool = False,
        region: Region | None = None,
    ) -> Weight:
        """A module's matrix. If `transposed`, a float one is stored as `[inputs, outputs]`."""

    def block_type(self, module: str) -> str | None:
        """In a GGUF file, where each matrix has a type of its own, the name of that."""

    def ignore(self, *names: str) -> None:
        """Count these tensors, or all those of these modules, as used."""

    def check_all_used(self) -> None: ...

    def close(self) -> None: ...


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.name
        self._format = declared_format(checkpoint)  # Refuses a format before its download.
        self._tensors = Tensors(checkpoint.weight_files())
        if self._format is None:
            self._format = undeclared_format(checkpoint, self._tensors)

    def names(self) -> list[str]:
        return self._tensors.names()

    def has(self, name: str) -> bool:
        endings = ("", ".weight", ".qweight", ".weight_packed", ".B")
        return any(name + ending in self._tensors for ending in endings)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._tensors.read(name, shape)

    def integers(self, name: str, size: int) -> Tensor:
        return self._tensors.read(name, [size], (torch.int64, torch.int32, torch.bool)).long()

    def stacked(
        self, name: str, shape: tuple[int, int, int], index: int, transposed: bool, region: Region
    ) -> Weight:
        count, outputs, inputs = shape
        module = StackedModule(self._tensors, name, outputs, inputs, region, count, index)
        return self._read(module, transposed)

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        transposed: bool = False,
        region: Region | None = None,
    ) -> Weight:
        region = region or Region.whole(outputs, inputs)
        return self._read(Module(self._tensors, module, outputs, inputs, region), transposed)

    def block_type(self, module: str) -> str | None:
        return self._tensors.block_type(f"{module}.weight")

    def ignore(self, *names: str) -> None:
        unread, modules = self._tensors.unread, tuple(f"{name}." for name in names)
        unread.difference_update(names, [name for name in unread if name.startswith(modules)])

    def check_all_used(self) -> None:
        """A layer's tensor that is left over means that the config describes another model."""
        unused = [name for name in sorted(self._tensors.unread) if self._matters(name)]
        for name in unused:
            if {"layers", "h"} & set(name.split(".")):
                raise self._tensors.error(
                    name, f"has no place in the model that {self._tensors.config} describes"
                )
        if unused:
            logger.warning(
                "%s has tensors that are not used: %s", self._name, ", ".join(unused[:8])
            )

    def close(self) -> None:
        self._tensors.close()

    def _read(self, module: Module, transposed: bool) -> Weight:
        name, whole = module.stored_name("weight"), (module.outputs, module.inputs)
        if blocks := self._tensors.quantized(name, whole, module.region):
            return blocks
        if self._format and (quantized := self._format.unpack(module)):
            return quantized
        shape, region = [module.outputs, module.inputs], module.region
        if transposed:
            return module.read("weight", shape[::-1], only=region[::-1]).T.contiguous()
        return module.read("weight", shape, only=region)

    def _matters(self, name: str) -> bool:
        if name.endswith(_IGNORED_ENDINGS) or _IGNORED_PARTS & set(name.split(".")):
            return False
        if self._is_of_mtp_head(name):
            return False
        # Old GPTQ exports give every layer a bias, of zeros.
        return not name.endswith(".bias") or bool(self._tensors.read(name, None).any())

    def _is_of_mtp_head(self, name: str) -> bool:
        """Qwen and Nemotron store one under `mtp`, DeepSeek and GLM as a layer with an `enorm`."""
        parts = name.split(".")
        modules = (".".join(parts[:end]) for end in range(1, len(parts)))
        return "mtp" in parts or any(f"{each}.enorm.weight" in self._tensors for each in modules)


class RandomWeights:
    """Stands in for the files, to measure speed without a download. All ranks draw the same."""

    def names(self) -> list[str]:
        return []

    def has(self, name: str) -> bool:
        return False

    def tensor(self, name: str, *shape: int) -> Tensor:
        values = _uniform(name, shape, shape[-1] ** -0.5 if shape else 1)
        is_norm = len(shape) == 1 and name.endswith(".weight")
        return values + 1 if is_norm else values

    def integers(self, name: str, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.int64)

    def stacked(
        self, name: str, shape: tuple[int, int, int], index: int, transposed: bool, region: Region
    ) -> Weight:
        return self.matrix(f"{name}.{index}", *shape[1:], region=region)

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        transposed: bool = False,
        region: Region | None = None,
    ) -> Weight:
        """Drawn in strips of columns, since Gemma 4 reads a huge table one strip at a time."""
        rows, columns = region or Region.whole(outputs, inputs)
        needed, own = tiles(columns, _STRIP)
        starts = torch.arange(0, inputs, _STRIP)[needed].tolist()
        widths = [min(_STRIP, inputs - start) for start in starts]
        drawn = torch.empty(len(torch.arange(outputs)[rows]), sum(widths), dtype=torch.bfloat16)
        for start, strip in zip(starts, drawn.split(widths, dim=1), strict=True):
            strip[:] = _uniform(f"{module}.{start}", (outputs, strip.shape[1]), inputs**-0.5)[rows]
        return drawn[:, own].contiguous()

    def block_type(self, module: str) -> str | None:
        return None

    def ignore(self, *names: str) -> None:
        pass

    def check_all_used(self) -> None:
        pass

    def close(self) -> None:
        pass


def _uniform(name: str, shape: tuple[int, ...], limit: float) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-limit, limit, generator=generator)
