"""A model's weights by name: from its files, whatever their format, or drawn at random."""

import logging
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from surefoot.backends.weights import Quantized, Weight
from surefoot.checkpoints.checkpoint import Checkpoint
from surefoot.checkpoints.formats import declared_format, legacy_format
from surefoot.checkpoints.formats.module import Module, StackedModule
from surefoot.checkpoints.tensors import Tensors

logger = logging.getLogger(__name__)

# What exporters store besides weights: buffers, the scales of activations and KV, image encoders.
_IGNORED_ENDINGS = (
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    ".attn.bias",
    ".attn.masked_bias",
    ".workspace",
    ".input_scale",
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
_IGNORED_PARTS = {"vision_tower", "multi_modal_projector"}


class Weights(Protocol):
    def has(self, name: str) -> bool:
        """Whether a tensor, or a module's matrix in any format, is stored under this name."""

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A float tensor."""

    def stacked(self, name: str, count: int, outputs: int, inputs: int) -> Iterator[Weight]:
        """The matrices of one tensor, which may be too large to read at once."""

    def matrix(self, module: str, outputs: int, inputs: int, transposed: bool = False) -> Weight:
        """A module's matrix. If `transposed`, a float one is stored as `[inputs, outputs]`."""

    def check_all_used(self) -> None: ...

    def close(self) -> None: ...


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.name
        self._format = declared_format(checkpoint)  # Refuses a format before its download.
        self._tensors = Tensors(checkpoint.weight_files())
        if self._format is None:
            self._format = legacy_format(checkpoint, self._tensors)

    def has(self, name: str) -> bool:
        endings = ("", ".weight", ".qweight", ".weight_packed", ".B")
        return any(name + ending in self._tensors for ending in endings)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._tensors.read(name, shape)

    def stacked(self, name: str, count: int, outputs: int, inputs: int) -> Iterator[Weight]:
        for index in range(count):
            module = StackedModule(self._tensors, name, outputs, inputs, count, index)
            yield self._unpack(module) or module.read("weight", [outputs, inputs])

    def matrix(self, module: str, outputs: int, inputs: int, transposed: bool = False) -> Weight:
        if quantized := self._unpack(Module(self._tensors, module, outputs, inputs)):
            return quantized
        if transposed:
            return self.tensor(f"{module}.weight", inputs, outputs).T.contiguous()
        return self.tensor(f"{module}.weight", outputs, inputs)

    def check_all_used(self) -> None:
        """A layer's tensor that is left over means that the config describes another model."""
        unused = [name for name in sorted(self._tensors.unread) if self._matters(name)]
        for name in unused:
            if {"layers", "h"} & set(name.split(".")):
                raise self._tensors.error(
                    name, "has no place in the model that config.json describes"
                )
        if unused:
            logger.warning(
                "%s has tensors that are not used: %s", self._name, ", ".join(unused[:8])
            )

    def close(self) -> None:
        self._tensors.close()

    def _unpack(self, module: Module) -> Quantized | None:
        return None if self._format is None else self._format.unpack(module)

    def _matters(self, name: str) -> bool:
        if name.endswith(_IGNORED_ENDINGS) or _IGNORED_PARTS & set(name.split(".")):
            return False
        # Old GPTQ exports give every layer a bias, of zeros.
        return not name.endswith(".bias") or bool(self._tensors.read(name, None).any())


class RandomWeights:
    """Stands in for the files, to measure speed without a download."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def has(self, name: str) -> bool:
        return False

    def tensor(self, name: str, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16)
        values.uniform_(-(shape[-1] ** -0.5), shape[-1] ** -0.5, generator=self._generator)
        is_norm = len(shape) == 1 and name.endswith(".weight")
        return values + 1 if is_norm else values

    def stacked(self, name: str, count: int, outputs: int, inputs: int) -> Iterator[Tensor]:
        return (self.tensor(name, outputs, inputs) for _ in range(count))

    def matrix(self, module: str, outputs: int, inputs: int, transposed: bool = False) -> Weight:
        return self.tensor(f"{module}.weight", outputs, inputs)

    def check_all_used(self) -> None:
        pass

    def close(self) -> None:
        pass
