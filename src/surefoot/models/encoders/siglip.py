"""SigLIP's vision transformer, which takes squares of one size: in SmolVLM and in Gemma 3."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field
from torch import Tensor

from surefoot.backends.ops import Attention
from surefoot.checkpoints import Checkpoint
from surefoot.core.images import ImageInfo
from surefoot.models.encoders.encoder import (
    Attend,
    Encoder,
    Patches,
    VisionBlock,
    average,
    load_layer_norm,
    load_patch_embedding,
)
from surefoot.models.layers.blocks import Norm
from surefoot.models.layers.mlp import load_mlp
from surefoot.models.loader import Loader
from surefoot.models.model import Count, Model, Positive, Size, activation, parse_config


class _Tower(Struct):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    image_size: Count = 224
    patch_size: Count = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    def __post_init__(self) -> None:
        activation(self.hidden_act)


class _SmolVlmTower(_Tower):
    hidden_size: Size = 1152
    num_attention_heads: Count = 16
    patch_size: Count = 32


class _SmolVlmConfig(Struct):
    vision_config: _SmolVlmTower = field(default_factory=_SmolVlmTower)
    scale_factor: Count = 2


class _Gemma3Config(Struct):
    vision_config: _Tower = field(default_factory=_Tower)
    mm_tokens_per_image: Count = 256


class _Siglip(Encoder):
    def load_tower(
        self, load: Loader, root: str, tower: _Tower, merge: int, bidirectional: bool = False
    ) -> None:
        """A token stands for `merge` by `merge` patches."""
        hidden, count, size = tower.hidden_size, tower.num_attention_heads, tower.patch_size
        grid, head_dim = tower.image_size // size, hidden // count
        if not merge or grid % merge:
            raise ValueError(f"{grid} patches a side cannot be merged in groups of {merge}")
        self.ops, self.patch_size = load.backend, size
        self.patch_floats = 8 * hidden + tower.intermediate_size
        self.info = ImageInfo(
            token_side=size * merge,
            side=tower.image_size,
            max_tokens=(grid // merge) ** 2,
            bidirectional=bidirectional,
        )
        load = load.for_encoder(count)
        heads = load.shard.heads(count, count, head_dim)
        self.attention = Attention(heads.queries, heads.kv, head_dim, head_dim**-0.5)

        def norm(name: str) -> Norm:
            return load_layer_norm(load, name, hidden, tower.layer_norm_eps)

        def block(name: str) -> VisionBlock:
            qkv = {f"{name}.self_attn.{part}_proj": hidden for part in "qkv"}
            sizes = hidden, tower.intermediate_size, hidden
            return VisionBlock(
                norm(f"{name}.layer_norm1"),
                load.linear(qkv, hidden, bias=True, rows=heads.qkv_rows),
                load.projection(f"{name}.self_attn.out_proj", hidden, heads.results, bias=True),
                norm(f"{name}.layer_norm2"),
                load_mlp(load, f"{name}.mlp.fc1", f"{name}.mlp.fc2", sizes, tower.hidden_act),
            )

        tables = f"{root}embeddings"
        self._embedding = load_patch_embedding(
            load, f"{tables}.patch_embedding", hidden, size, size
        )
        self._positions = load.vector(f"{tables}.position_embedding.weight", grid**2, hidden)
        self._blocks = [block(f"{root}encoder.layers.{i}") for i in range(tower.num_hidden_layers)]
        self._norm = norm(f"{root}post_layernorm")

    def tower(self, patches: Patches, attend: Attend) -> Tensor:
        positions = self._positions[patches.y * patches.width + patches.x]
        x = self.ops.linear(patches.pixels.flatten(1), self._embedding, positions)
        for block in self._blocks:
            x = block(self.ops, x, attend)
        return self._norm(self.ops, x)


class SmolVlmEncoder(_Siglip):
    """A token is a projection of its patches, side by side."""

    model_types = ("idefics3", "smolvlm")

    def __init__(
        self, checkpoint: Checkpoint, settings: dict[str, Any], load: Loader, model: Model
    ) -> None:
        config = parse_config(checkpoint, checkpoint.config, _SmolVlmConfig)
        self.load_tower(load, "model.vision_model.", config.vision_config, config.scale_factor)
        self._projection = load.for_encoder(heads=0).linear(
            {"model.connector.modality_projection.proj": model.hidden_size},
            config.vision_config.hidden_size * config.scale_factor**2,
        )

    def forward(self, patches: Patches, attend: Attend) -> Sequence[Tensor]:
        merged = self.tower(patches, attend).view(self.info.max_tokens, -1)
        return [self.ops.linear(merged, self._projection)]


class Gemma3Encoder(_Siglip):
    """A token is a projection of its patches' mean."""

    model_types = ("gemma3",)

    def __init__(
        self, checkpoint: Checkpoint, settings: dict[str, Any], load: Loader, model: Model
    ) -> None:
        config = parse_config(checkpoint, checkpoint.config, _Gemma3Config)
        tower, hidden = config.vision_config, config.vision_config.hidden_size
        merge = tower.image_size // tower.patch_size // math.isqrt(config.mm_tokens_per_image)
        root = load.prefix("multi_modal_projector.mm_soft_emb_norm", "", "model.")
        towers = f"{root}vision_tower.vision_model.", f"{root}vision_tower."
        self.load_tower(load, load.prefix("post_layernorm", *towers), tower, merge, True)

        name = f"{root}multi_modal_projector"
        stored = load.vector(f"{name}.mm_soft_emb_norm.weight", hidden)
        self._mean_norm = Norm(1 + stored, tower.layer_norm_eps)
        weight = load.vector(f"{name}.mm_input_projection_weight", hidden, model.hidden_size)
        self._projection = self.ops.matrix(weight.T.contiguous().cpu())

    def forward(self, patches: Patches, attend: Attend) -> Sequence[Tensor]:
        ops, x = self.ops, self.tower(patches, attend)
        mean = average(ops, x, len(x) // self.info.max_tokens)
        return [ops.linear(self._mean_norm(ops, mean), self._projection)]
