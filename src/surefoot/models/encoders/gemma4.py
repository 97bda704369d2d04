"""Gemma 4's vision transformer, and the few layers that stand in for it in the unified model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from surefoot.backends.ops import Activation, Attention, Backend
from surefoot.checkpoints import Checkpoint
from surefoot.core.images import ImageInfo
from surefoot.models.encoders.encoder import (
    Attend,
    Encoder,
    Patches,
    average,
    axial_rope,
    load_layer_norm,
)
from surefoot.models.layers.blocks import Norm
from surefoot.models.layers.projections import JoinedProjection, Projection
from surefoot.models.loader import Loader
from surefoot.models.model import Count, Model, Positive, Size, activation, parse_config
from surefoot.models.shard import Cut


class _Rope(Struct):
    rope_theta: Positive = 100.0


class _Tower(Struct):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Count = 16
    num_attention_heads: Count = 12
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    rope_parameters: _Rope | None = None
    pooling_kernel_size: Count = 3
    patch_size: Count = 16
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False
    # The unified model's.
    mm_embed_dim: Size = 3840
    mm_posemb_size: Size = 1120


class _Settings(Struct):
    max_soft_tokens: Count = 280


@dataclass(frozen=True)
class _Linear:
    """The E models clip each matrix's input and output, as they were trained to be quantized."""

    projection: Projection
    limits: Sequence[Tensor]  # Empty, or the least and the greatest input, and then output.

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        x = x.clamp(*self.limits[:2]) if self.limits else x
        y = self.projection(ops, x)
        return y.clamp(*self.limits[2:]) if self.limits else y


@dataclass(frozen=True)
class _Block:
    norms: Sequence[Norm]  # Before and after attention, and before and after the MLP.
    qkv: Sequence[_Linear]
    head_norms: Norm  # Of all of those heads, side by side.
    heads: int
    out: _Linear
    gate: _Linear
    up: _Linear
    down: _Linear
    activation: Activation

    def __call__(self, ops: Backend, x: Tensor, attend: Attend) -> Tensor:
        normed = self.norms[0](ops, x)
        qkv = ops.concat([linear(ops, normed) for linear in self.qkv])
        qkv = ops.rms_norm(qkv, self.head_norms.weight, self.head_norms.eps, self.heads)
        x = ops.add(x, self.norms[1](ops, self.out(ops, attend(qkv))))
        normed = self.norms[2](ops, x)
        gate = self.gate(ops, normed)
        gate = ops.activate(gate, gate.new_zeros(gate.shape[1]), self.activation)
        inner = ops.multiply(gate, self.up(ops, normed))
        return ops.add(x, self.norms[3](ops, self.down(ops, inner)))


class _Gemma4(Encoder):
    """Both kinds end with a norm and a projection into the language model."""

    sees_ahead: str | None = None  # The default of `use_bidirectional_attention`.

    def configure(self, checkpoint: Checkpoint, settings: dict[str, Any], load: Loader) -> _Tower:
        tower = parse_config(checkpoint, checkpoint.config["vision_config"], _Tower)
        text, self.ops = checkpoint.text_config, load.backend
        self.token = text.get("pad_token_id") or 0  # Its layers' own embeddings go by that.
        self.info = ImageInfo(
            token_side=tower.patch_size * tower.pooling_kernel_size,
            max_tokens=parse_config(checkpoint, settings, _Settings).max_soft_tokens,
            bidirectional=text.get("use_bidirectional_attention", self.sees_ahead) == "vision",
        )
        return tower

    def load_projection(self, load: Loader, inputs: int, outputs: int, eps: float) -> None:
        owners = "model.embed_vision.", "model.embed_vision.multimodal_embedder."
        name = load.prefix("embedding_projection", *owners) + "embedding_projection"
        self._norm = Norm(torch.ones(inputs, device=self.ops.device), eps)
        self._projection = load.linear({name: outputs}, inputs)

    def project(self, x: Tensor) -> Sequence[Tensor]:
        return [self.ops.linear(self._norm(self.ops, x), self._projection)]


class Gemma4Encoder(_Gemma4):
    model_types = ("gemma4",)

    def __init__(
        self, checkpoint: Checkpoint, settings: dict[str, Any], load: Loader, model: Model
    ) -> None:
        tower = self._tower = self.configure(checkpoint, settings, load)
        hidden, root = tower.hidden_size, "model.vision_tower"
        load = load.for_encoder(tower.num_attention_heads)
        self.patch_size = tower.patch_size
        self.patch_floats = 8 * hidden + 4 * tower.intermediate_size
        embedder = f"{root}.patch_embedder"
        self._embedding = load.linear({f"{embedder}.input_proj": hidden}, 3 * tower.patch_size**2)
        shape = 2, tower.position_embedding_size, hidden
        self._positions = load.vector(f"{embedder}.position_embedding_table", *shape)
        layers = range(tower.num_hidden_layers)
        self._blocks = [self._load_block(load, f"{root}.encoder.layers.{i}") for i in layers]
        parts = ("std_bias", "std_scale") if tower.standardize else ()
        self._standard = [load.vector(f"{root}.{part}", hidden) for part in parts]
        self.load_projection(load, hidden, model.hidden_size, tower.rms_norm_eps)

    def rope(self, patches: Patches) -> Tensor:
        tower, size = self._tower, max(patches.height, patches.width)
        theta = (tower.rope_parameters or _Rope()).rope_theta
        return axial_rope(patches.x, patches.y, size, tower.head_dim, theta)

    def forward(self, patches: Patches, attend: Attend) -> Sequence[Tensor]:
        ops, tower = self.ops, self._tower
        positions = self._positions[0, patches.x] + self._positions[1, patches.y]
        x = ops.linear(2 * patches.pixels.flatten(1) - 1, self._embedding, positions)
        for block in self._blocks:
            x = block(ops, x, attend)
        x = average(ops, x, tower.pooling_kernel_size**2) * tower.hidden_size**0.5
        return self.project((x - self._standard[0]) * self._standard[1] if self._standard else x)

    def _load_block(self, load: Loader, name: str) -> _Block:
        tower, hidden, size = self._tower, self._tower.hidden_size, self._tower.head_dim
        count, kv_count = tower.num_attention_heads, tower.num_key_value_heads
        own, own_kv = load.shard.own_heads(count, kv_count)
        self.attention = Attention(len(own), len(own_kv), size, scale=1.0)
        # Here each half of a head is rotated within itself. With the middle quarters swapped, that
        # is the usual pairing.
        plain = torch.arange(size)
        swapped = plain.view(2, 2, -1).transpose(0, 1).flatten()

        def indices(heads: range, order: Tensor) -> Tensor:
            return (torch.tensor(heads)[:, None] * size + order).flatten()

        def limits(part: str) -> list[Tensor]:
            ends = ("input_min", "input_max", "output_min", "output_max")
            return [load.vector(f"{name}.{part}.{e}") for e in ends if tower.use_clipped_linears]

        def linear(part: str, outputs: int, rows: Tensor) -> _Linear:
            matrix = load.linear({f"{name}.{part}.linear": outputs}, hidden, rows=rows)
            return _Linear(JoinedProjection(matrix), limits(part))

        def projection(part: str, inputs: Cut) -> _Linear:
            return _Linear(load.projection(f"{name}.{part}.linear", hidden, inputs), limits(part))

        def weight(part: str, width: int = hidden) -> Tensor:
            return load.vector(f"{name}.{part}.weight", width)

        places = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        q_norm, k_norm = (weight(f"self_attn.{part}_norm", size)[swapped] for part in "qk")
        k_norms, width = k_norm.repeat(len(own_kv)), tower.intermediate_size
        head_norms = torch.cat([q_norm.repeat(len(own)), k_norms, torch.ones_like(k_norms)])
        inner = load.shard.cut_inner(width)
        return _Block(
            [Norm(weight(f"{place}_layernorm"), tower.rms_norm_eps) for place in places],
            [
                linear("self_attn.q_proj", count * size, indices(own, swapped)),
                linear("self_attn.k_proj", kv_count * size, indices(own_kv, swapped)),
                linear("self_attn.v_proj", kv_count * size, indices(own_kv, plain)),
            ],
            Norm(head_norms, tower.rms_norm_eps),
            len(own) + 2 * len(own_kv),
            projection("self_attn.o_proj", load.shard.cut_heads(count, kv_count, size)),
            linear("mlp.gate_proj", width, inner.indices),
            linear("mlp.up_proj", width, inner.indices),
            projection("mlp.down_proj", inner),
            activation(tower.hidden_activation),
        )


class Gemma4UnifiedEncoder(_Gemma4):
    """A token is one large patch. Only the language model lets patches see each other."""

    model_types = ("gemma4_unified",)
    sees_ahead = "vision"

    def __init__(
        self, checkpoint: Checkpoint, settings: dict[str, Any], load: Loader, model: Model
    ) -> None:
        tower, load = self.configure(checkpoint, settings, load), load.for_encoder(heads=0)
        self.patch_size, hidden = self.info.token_side, tower.mm_embed_dim
        inputs = 3 * self.patch_size**2
        self.patch_floats = 4 * (inputs + hidden)
        root = load.prefix("patch_dense", "model.vision_embedder.", "model.embed_vision.")
        sizes = {"patch_ln1": inputs, "patch_ln2": hidden, "pos_norm": hidden}
        self._norms = [load_layer_norm(load, root + n, size, 1e-5) for n, size in sizes.items()]
        self._embedding = load.linear({f"{root}patch_dense": hidden}, inputs, bias=True)
        self._positions = load.vector(f"{root}pos_embedding", tower.mm_posemb_size, 2, hidden)
        self.load_projection(load, hidden, model.hidden_size, tower.rms_norm_eps)

    def forward(self, patches: Patches, attend: Attend) -> Sequence[Tensor]:
        ops, (before, after, last) = self.ops, self._norms
        x = after(ops, ops.linear(before(ops, patches.pixels.flatten(1)), self._embedding))
        positions = self._positions[patches.x, 0] + self._positions[patches.y, 1]
        return self.project(last(ops, ops.add(x, positions)))
