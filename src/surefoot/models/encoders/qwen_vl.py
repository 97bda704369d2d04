"""The vision transformer of Qwen3-VL and of Qwen3.5 and later, which takes images of any shape.

In Qwen3-VL, some of its middle layers also feed the language model's first layers ("DeepStack").
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from msgspec import Struct, field
from torch import Tensor

from surefoot.backends.ops import Attention, Backend
from surefoot.checkpoints import Checkpoint
from surefoot.core.images import ImageInfo
from surefoot.models.encoders.encoder import (
    Attend,
    Encoder,
    Patches,
    VisionBlock,
    axial_rope,
    load_layer_norm,
    load_patch_embedding,
)
from surefoot.models.layers.blocks import Mlp, Norm
from surefoot.models.layers.mlp import load_mlp
from surefoot.models.loader import Loader
from surefoot.models.model import Count, Length, Model, Positive, Size, parse_config

_EPS = 1e-6


class _Rope(Struct):
    rope_theta: Positive = 10_000.0


class _Tower(Struct):
    depth: Count = 27
    hidden_size: Size = 1152
    hidden_act: str = "gelu_pytorch_tanh"
    intermediate_size: Size = 4304
    num_heads: Count = 16
    patch_size: Count = 16
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)
    rope_parameters: _Rope | None = None


class _Area(Struct):
    longest_edge: Length = 28 * 28 * 1280  # Despite its name, the most pixels.


class _Settings(Struct):
    size: _Area = field(default_factory=_Area)


class _Merger(NamedTuple):
    """Turns each token's patches into one row. Its norm takes them one by one, or together."""

    norm: Norm
    mlp: Mlp
    patches: int

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        normed = self.norm(ops, x.view(-1, len(self.norm.weight)))
        return self.mlp(ops, normed.view(len(x) // self.patches, -1))


def _is_deep(checkpoint: Checkpoint) -> bool:
    return str(checkpoint.config["model_type"]).startswith("qwen3_vl")


class QwenEncoder(Encoder):
    model_types = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")

    def __init__(
        self, checkpoint: Checkpoint, settings: dict[str, Any], load: Loader, model: Model
    ) -> None:
        tower = self._tower = parse_config(checkpoint, checkpoint.config["vision_config"], _Tower)
        hidden, size, merge = tower.hidden_size, tower.patch_size, tower.spatial_merge_size
        self.ops, self.patch_size = load.backend, size
        self.patch_floats = 12 * hidden + tower.intermediate_size
        # Rounding to whole tokens can take a long, thin image over the processor's limit.
        tokens = (
            parse_config(checkpoint, settings, _Settings).size.longest_edge // (size * merge) ** 2
        )
        self.info = ImageInfo(token_side=size * merge, max_tokens=tokens + 256, mrope=True)

        load, head_dim = load.for_encoder(tower.num_heads), hidden // tower.num_heads
        root = load.prefix("pos_embed", "model.visual.", "visual.")
        heads = load.shard.heads(tower.num_heads, tower.num_heads, head_dim)
        self.attention = Attention(heads.queries, heads.kv, head_dim, head_dim**-0.5)

        def mlp(name: str, sizes: tuple[int, int, int], then: str) -> Mlp:
            return load_mlp(load, f"{name}.linear_fc1", f"{name}.linear_fc2", sizes, then)

        def block(name: str) -> VisionBlock:
            qkv = {f"{name}.attn.qkv": 3 * hidden}
            return VisionBlock(
                load_layer_norm(load, f"{name}.norm1", hidden, _EPS),
                load.linear(qkv, hidden, bias=True, rows=heads.qkv_rows),
                load.projection(f"{name}.attn.proj", hidden, heads.results, bias=True),
                load_layer_norm(load, f"{name}.norm2", hidden, _EPS),
                mlp(f"{name}.mlp", (hidden, tower.intermediate_size, hidden), tower.hidden_act),
            )

        def merger(name: str, normed: int) -> _Merger:
            sizes = hidden * merge**2, hidden * merge**2, model.hidden_size
            norm = load_layer_norm(load, f"{name}.norm", normed, _EPS)
            return _Merger(norm, mlp(name, sizes, "gelu"), merge**2)

        kernel = tower.temporal_patch_size, size, size
        self._embedding = load_patch_embedding(load, f"{root}patch_embed.proj", hidden, *kernel)
        side = math.isqrt(tower.num_position_embeddings)
        self._positions = load.vector(f"{root}pos_embed.weight", side**2, hidden).view(
            side, side, -1
        )
        self._blocks = [block(f"{root}blocks.{i}") for i in range(tower.depth)]
        self._merger = merger(f"{root}merger", hidden)
        self.mrope_section = (24, 20, 20) if _is_deep(checkpoint) else (11, 11, 10)
        self._deep_mergers = {
            layer: merger(f"{root}deepstack_merger_list.{i}", hidden * merge**2)
            for i, layer in enumerate(self.deep_layers(checkpoint))
        }
        if len(self._deep_mergers) >= model.layers:
            raise ValueError("deepstack_visual_indexes has more entries than the model has layers")
        self.outputs += len(self._deep_mergers)

    @classmethod
    def deep_layers(cls, checkpoint: Checkpoint) -> Sequence[int]:
        tower = parse_config(checkpoint, checkpoint.config["vision_config"], _Tower)
        return tower.deepstack_visual_indexes if _is_deep(checkpoint) else ()

    def rope(self, patches: Patches) -> Tensor:
        tower, size = self._tower, max(patches.height, patches.width)
        theta = (tower.rope_parameters or _Rope()).rope_theta
        return axial_rope(patches.y, patches.x, size, tower.hidden_size // tower.num_heads, theta)

    def forward(self, patches: Patches, attend: Attend) -> Sequence[Tensor]:
        ops, deep = self.ops, []
        grid = _stretched(
            _stretched(self._positions, patches.height).transpose(0, 1), patches.width
        )
        frames = patches.pixels.flatten(1).repeat(1, self._tower.temporal_patch_size)
        x = ops.linear(frames, self._embedding, grid[patches.x, patches.y])
        del frames, grid
        for layer, block in enumerate(self._blocks):
            x = block(ops, x, attend)
            if layer in self._deep_mergers:
                deep.append(self._deep_mergers[layer](ops, x))
        return [self._merger(ops, x), *deep]


def _stretched(table: Tensor, length: int) -> Tensor:
    """Interpolates linearly along the first axis, and keeps both ends."""
    last = len(table) - 1
    places = torch.arange(length, device=table.device) * last / max(length - 1, 1)
    below = places.long()
    share = (places - below)[:, None, None]
    return table[below] * (1 - share) + table[(below + 1).clamp(max=last)] * share
