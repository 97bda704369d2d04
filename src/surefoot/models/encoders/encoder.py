"""What every image encoder provides, and the parts that they share.

An encoder runs op by op, on one image at a time, so an image's bits depend on nothing else. Between
the ops it uses torch only to move values and to combine them one by one, never for a sum.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.backends.ops import Attention, Backend, Matrix, Rows
from surefoot.checkpoints import Checkpoint
from surefoot.core.batch import Span, pages_for
from surefoot.core.images import Image, ImageInfo
from surefoot.models.layers.blocks import Mlp, Norm
from surefoot.models.layers.projections import Projection
from surefoot.models.loader import Loader
from surefoot.models.model import Model

Attend = Callable[[Tensor], Tensor]  # From all patches' q, k and v to what each has attended to.


class Patches(NamedTuple):
    """An image's patches. Those of one token are adjacent, so merging them is a reshape."""

    pixels: Tensor  # [patches, side, side, 3], normalized.
    y: Tensor  # Each one's place in the grid of patches.
    x: Tensor
    height: int  # Of that grid.
    width: int


class Encoder(ABC):
    model_types: ClassVar[tuple[str, ...]]  # Those of the whole checkpoint.

    ops: Backend
    info: ImageInfo
    patch_size: int
    patch_floats: int  # About what a patch's activations take at once.
    outputs: int = 1  # How many results `forward` has.
    attention: Attention | None = None  # The same in every layer.
    mrope_section: tuple[int, ...] = ()  # If the language model's config names none.
    token: int | None = None  # If set, the language model takes an image's tokens for this one.

    @abstractmethod
    def __init__(
        self, checkpoint: Checkpoint, settings: dict[str, Any], load: Loader, model: Model
    ) -> None:
        """`settings` are those of the image processor, and `model` is the language model."""

    @abstractmethod
    def forward(self, patches: Patches, attend: Attend) -> Sequence[Tensor]:
        """The tokens' embeddings, and then what is added after each of the model's first layers."""

    @classmethod
    def deep_layers(cls, checkpoint: Checkpoint) -> Sequence[int]:
        """Its layers that give a result each, besides the last."""
        return ()

    def rope(self, patches: Patches) -> Tensor | None:
        """As `Attention.rope`, with an entry for each patch."""
        return None

    def encode(self, image: Image) -> Tensor:
        """The results of `forward`, side by side."""
        ops, patches = self.ops, self._patches(image)
        count, pages = len(patches.y), pages_for(len(patches.y))
        if layer := self.attention:  # A layer's KV is not read again, so all share one.
            layer = replace(layer, rope=self.rope(patches), bidirectional=True)
            cache = ops.kv_cache(pages, layer.kv_heads, layer.head_dim, quantized=False)

        def forward(rows: Rows) -> Tensor:
            def attend(qkv: Tensor) -> Tensor:
                assert layer
                return ops.attention(qkv, rows, cache, layer)

            return ops.concat(self.forward(patches, attend))

        span = Span(range(pages), 0, [0] * count, bidirectional=[(0, count)])
        return ops.compile(forward, count, eager=True)([span])

    def most_bytes(self) -> int:
        """What encoding the largest image takes."""
        patches = self.info.max_tokens * (self.info.token_side // self.patch_size) ** 2
        return 4 * patches * self.patch_floats

    def _patches(self, image: Image) -> Patches:
        size, device = self.patch_size, self.ops.device
        merge = self.info.token_side // size

        def by_token(grid: Any, cell: int) -> Tensor:
            rest = grid.shape[2:]
            grid = grid[: image.rows * merge * cell, : image.columns * merge * cell]
            grid = grid.reshape(image.rows, merge, cell, image.columns, merge, cell, -1)
            cells = grid.transpose(0, 3, 1, 4, 2, 5, 6).reshape(-1, cell, cell, *rest)
            return torch.from_numpy(cells.copy()).to(device)

        rgb = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)
        scale, offset = torch.tensor([image.scale, image.offset], device=device)
        height, width = image.rows * merge, image.columns * merge
        y, x = (by_token(each, 1).flatten() for each in np.indices((height, width)))
        return Patches(by_token(rgb, size) * scale + offset, y, x, height, width)


@dataclass(frozen=True)
class VisionBlock:
    """A layer of a plain vision transformer. Ranks share it as they do a language model's."""

    attention_norm: Norm
    qkv: Matrix
    out: Projection
    mlp_norm: Norm
    mlp: Mlp

    def __call__(self, ops: Backend, x: Tensor, attend: Attend) -> Tensor:
        x = self.out(ops, attend(ops.linear(self.attention_norm(ops, x), self.qkv)), x)
        return self.mlp(ops, self.mlp_norm(ops, x), residual=x)


def load_layer_norm(load: Loader, name: str, size: int, eps: float) -> Norm:
    return Norm(load.vector(f"{name}.weight", size), eps, load.vector(f"{name}.bias", size))


def load_patch_embedding(load: Loader, name: str, outputs: int, *kernel: int) -> Matrix:
    """A convolution whose stride is its kernel's size, as a matrix that reads channels last."""
    weight = load.vector(f"{name}.weight", outputs, 3, *kernel).movedim(1, -1).flatten(1)
    return load.backend.matrix(weight.cpu(), load.vector(f"{name}.bias", outputs).cpu())


def axial_rope(first: Tensor, second: Tensor, size: int, head_dim: int, theta: float) -> Tensor:
    """Half of the frequencies turn with the `first` coordinate, and half with the `second`.

    Coordinates are below `size`.
    """
    frequencies = theta ** -(np.arange(0, head_dim // 2, 2) / (head_dim // 2))
    angles = np.arange(size)[:, None] * frequencies
    table = torch.from_numpy(np.stack([np.cos(angles), np.sin(angles)], 1)).float().to(first.device)
    return torch.cat([table[first], table[second]], dim=2)


def average(ops: Backend, x: Tensor, count: int) -> Tensor:
    """The mean of each `count` adjacent rows."""
    return reduce(ops.add, (x[i::count].contiguous() for i in range(count))) / count
