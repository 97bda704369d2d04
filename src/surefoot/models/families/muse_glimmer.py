"""Muse Glimmer's language model: norms on both sides of each layer, and gated attention.

Most layers have a window and rope. The rest see everything, and have no rope.
"""

from dataclasses import replace
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor

from surefoot.backends.ops import Rows
from surefoot.models.families.llama import Llama, WindowedConfig
from surefoot.models.layers.blocks import Block, Norm, SandwichBlock, SelfAttention
from surefoot.models.loader import Loader
from surefoot.models.model import Count, Factor, Length, Positive, Size


class MuseGlimmerConfig(WindowedConfig, kw_only=True):
    vocab_size: Size = 202048
    hidden_size: Size = 6656
    intermediate_size: Size = 19968
    num_hidden_layers: Count = 52
    num_key_value_heads: Count | None = 2
    head_dim: Size | None = 128
    hidden_activation: str = "silu"
    rms_norm_eps: Positive = 1e-5
    post_norm_eps: Positive = 1e-8
    max_position_embeddings: Length = 131072
    sliding_window: Length | None = 2048
    # As in transformers, it tells only whether a layer has rope: 0 means none.
    layer_rope_theta: list[Annotated[float, Meta(ge=0)]] | None = None
    qk_scale_factor: Factor = 3.87
    output_multiplier: Factor = 0.19611613513818404
    final_logit_softcapping: Factor = 20.0

    def __post_init__(self) -> None:
        if self.layer_rope_theta and len(self.layer_rope_theta) != self.num_hidden_layers:
            raise ValueError("layer_rope_theta must have num_hidden_layers entries")
        self.hidden_act = self.hidden_activation
        super().__post_init__()

    def slides_by_default(self, layer: int) -> bool:
        return (self.num_hidden_layers - 1 - layer) % 4 != 0

    def logit_scale_and_cap(self) -> tuple[float, float | None]:
        return self.output_multiplier, self.final_logit_softcapping

    def attention_scale(self) -> float:
        return self.qk_scale_factor * super().attention_scale()

    def has_rope(self, layer: int) -> bool:
        thetas = self.layer_rope_theta
        return bool(thetas[layer]) if thetas else self.slides_by_default(layer)


class MuseGlimmer(Llama):
    architectures = ("MuseGlimmerForConditionalGeneration",)
    model_types = ("muse_glimmer_text", "muse_glimmer")
    config_type = MuseGlimmerConfig
    config: MuseGlimmerConfig
    prefixes = ("model.language_model.", "language_model.model.", "model.")

    def __init__(self, config: MuseGlimmerConfig, load: Loader, max_model_len: int) -> None:
        super().__init__(config, load, max_model_len)
        self.embedding_norm = Norm(self._ones(self.hidden_size), config.rms_norm_eps)
        load.ignore("model.vision_adapter", "model.vision_projection")

    def embed(self, rows: Rows) -> Tensor:
        return self.embedding_norm(self.ops, super().embed(rows))

    def load_block(self, load: Loader, name: str, layer: int) -> Block:
        def norm(part: str, eps: float) -> Norm:  # By 1 + w, unlike the final norm.
            return Norm(1 + load.vector(f"{name}.{part}_layernorm.weight", self.hidden_size), eps)

        before, after = self.config.rms_norm_eps, self.config.post_norm_eps
        return SandwichBlock(
            mixer_norm=norm("input", before),
            mixer=self.load_mixer(load, name, layer),
            attended_norm=norm("post_attention", after),
            mlp_norm=norm("pre_feedforward", before),
            mlp=self.load_mlp(load, name, layer),
            mlp_output_norm=norm("post_feedforward", after),
        )

    def load_attention(self, load: Loader, name: str, layer: int) -> SelfAttention:
        plain, ones = super().load_attention(load, name, layer), self._ones(self.head_dim)
        gate = {f"{name}.gate_proj": self.config.num_attention_heads * self.head_dim}
        rows = self.own_heads(load).results.indices
        return replace(
            plain,
            attention=replace(plain.attention, q_norm=ones, k_norm=ones),
            output_gate=load.linear(gate, self.hidden_size, activation="sigmoid", rows=rows),
        )

    def _ones(self, size: int) -> Tensor:
        """For the norms that have no weights."""
        return torch.ones(size, device=self.ops.device)
