"""Qwen3.5 to 3.8: mostly gated delta nets, and every few layers attention with an output gate."""

from dataclasses import replace
from typing import ClassVar, Literal

import torch
from torch import Tensor

from surefoot.backends.ops import LinearAttention, Matrix
from surefoot.models.families.llama import Llama, LlamaConfig
from surefoot.models.layers.blocks import Mixer, Norm
from surefoot.models.layers.recurrent import GatedLinearAttention, load_convolution, load_decay
from surefoot.models.loader import Loader
from surefoot.models.model import Config, Count, Length, Positive, Size, activation
from surefoot.models.shard import head_indices


class Qwen35Config(LlamaConfig, kw_only=True):
    vocab_size: Size = 248320
    intermediate_size: Size = 12288
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Length = 32768
    partial_rotary_factor: Positive | None = 0.25

    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    output_gate_type: Literal["silu", "swish", "sigmoid"] = "silu"  # Of the gated delta nets.

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        super().__post_init__()

    @property
    def linear_keys(self) -> int:
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def linear_values(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    def max_ranks(self) -> int:
        return min(super().max_ranks(), self.linear_num_value_heads)

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        return (layer + 1) % self.full_attention_interval == 0

    def load_norm(self, load: Loader, name: str, size: int | None = None) -> Norm:
        stored = super().load_norm(load, name, size)
        return Norm(1 + stored.weight, stored.eps)


class Qwen35(Llama):
    architectures: ClassVar[tuple[str, ...]] = (
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5ForCausalLM",
    )
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text", "qwen3_5")
    config_type: ClassVar[type[Config]] = Qwen35Config
    config: Qwen35Config
    prefixes = ("model.", "model.language_model.", "language_model.model.", "")
    qk_norms = ("q_norm", "k_norm")

    def load_mixer(self, load: Loader, block: str, layer: int) -> Mixer:
        if not self.config.attends(layer):
            return self._load_delta_net(load, f"{block}.linear_attn")
        name, config = f"{block}.self_attn", self.config
        output_gate = load.linear(
            {f"{name}.q_proj": 2 * config.num_attention_heads * self.head_dim},
            self.hidden_size,
            bias=config.attention_bias,
            activation="sigmoid",
            rows=self._query_rows(load) + self.head_dim,
        )
        return replace(self.load_attention(load, name, layer), output_gate=output_gate)

    def load_qkv(self, load: Loader, name: str, queries: int, keys: int) -> Matrix:
        parts = {f"{name}.q_proj": 2 * queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        own = self._query_rows(load)
        rows = torch.cat([own, self.own_heads(load).qkv_rows[len(own) :] + queries])
        return load.linear(parts, self.hidden_size, bias=self.config.attention_bias, rows=rows)

    def _query_rows(self, load: Loader) -> Tensor:
        """This rank's queries in q_proj, where each head's query is followed by its output gate."""
        own = self.own_heads(load).results.indices
        return own + own // self.head_dim * self.head_dim

    def load_delta_inputs(
        self, load: Loader, name: str, channels: Tensor, values: Tensor, heads: Tensor
    ) -> tuple[Matrix, Matrix, Matrix]:
        """This rank's `channels` of q, k and v, a and b of its `heads`, and its `values` of z."""
        config, hidden, count = self.config, self.hidden_size, self.config.linear_num_value_heads
        qkv = {f"{name}.in_proj_qkv": 2 * config.linear_keys + config.linear_values}
        ab = {f"{name}.in_proj_a": count, f"{name}.in_proj_b": count}
        z, then = {f"{name}.in_proj_z": config.linear_values}, activation(config.output_gate_type)
        return (
            load.linear(qkv, hidden, rows=channels),
            load.linear(ab, hidden, rows=torch.cat([heads, heads + count]), quantize=False),
            load.linear(z, hidden, rows=values, activation=then),
        )

    def _load_delta_net(self, load: Loader, name: str) -> GatedLinearAttention:
        config, count = self.config, self.config.linear_num_value_heads
        key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        own, own_keys = load.shard.own_heads(count, config.linear_num_key_heads)
        heads, values = head_indices(own, 1), head_indices(own, value_dim)
        keys, width = head_indices(own_keys, key_dim), config.linear_keys
        channels = torch.cat([keys, keys + width, values + 2 * width])
        shape = 2 * width + config.linear_values, config.linear_conv_kernel_dim
        then, decay = activation(config.hidden_act), load_decay(load, name, count, heads)
        # Unlike the model's other norms, this one multiplies by w and not by 1 + w.
        norm = load.vector(f"{name}.norm.weight", value_dim).repeat(len(own))
        results = load.shard.cut_heads(count, config.linear_num_key_heads, value_dim)
        return GatedLinearAttention(
            *self.load_delta_inputs(load, name, channels, values, heads),
            load_convolution(load, f"{name}.conv1d", *shape, channels, activation=then),
            LinearAttention("delta", len(own), len(own_keys), key_dim, value_dim, *decay),
            Norm(norm, config.rms_norm_eps),
            load.projection(f"{name}.out_proj", self.hidden_size, results),
        )
