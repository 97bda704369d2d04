"""Gemma 3's language model: norms on both sides of each layer, and mostly local attention."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

import torch
from msgspec import Meta
from torch import Tensor

from surefoot.backends.ops import Attention, Backend, Rows
from surefoot.models.families.llama import Llama, WindowedConfig
from surefoot.models.layers.blocks import Block, Norm, SandwichBlock
from surefoot.models.loader import Loader
from surefoot.models.model import Config, Count, Length, Positive, Size


class Gemma3Config(WindowedConfig, kw_only=True):
    vocab_size: Size = 262208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Size | None = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    max_position_embeddings: Length = 131072
    rope_theta: Positive = 1_000_000.0
    rope_local_base_freq: Positive = 10_000.0
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Size = 6
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: Annotated[float, Meta(ge=0, le=1e30)] | None = None
    use_bidirectional_attention: bool | str | None = False  # "vision" leaves text causal.

    def __post_init__(self) -> None:
        if self.attn_logit_softcapping:
            raise ValueError("attn_logit_softcapping is not supported")
        if self.use_bidirectional_attention not in (None, False, "vision"):
            raise ValueError("a model with use_bidirectional_attention cannot generate text")
        self.hidden_act = self.hidden_activation
        super().__post_init__()

    def context_length(self) -> int:
        return self.max_position_embeddings  # It already includes the rope scaling.

    def logit_scale_and_cap(self) -> tuple[float, float | None]:
        return 1.0, self.final_logit_softcapping

    def attention(self, *arguments: Any) -> Attention:
        return replace(super().attention(*arguments), bidirectional=True)  # Within an image.

    def attention_scale(self) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rope_settings(self, layer: int) -> dict[str, Any]:
        by_type = {k: v for k, v in (self.rope_parameters or {}).items() if isinstance(v, dict)}
        if self.slides(layer):
            return {"rope_theta": self.rope_local_base_freq} | by_type.get("sliding_attention", {})
        return by_type.get("full_attention", self.rope_parameters or {}) | (self.rope_scaling or {})

    def load_norm(self, load: Loader, name: str, size: int | None = None) -> Norm:
        stored = super().load_norm(load, name, size)
        return Norm(1 + stored.weight, stored.eps)


def rounded_root(size: int, ops: Backend) -> float:
    """The factor on an embedding: rounded to the model's precision, as in training."""
    return float(torch.tensor(size**0.5, dtype=getattr(torch, ops.precision)))


class Gemma3(Llama):
    architectures: ClassVar[tuple[str, ...]] = (
        "Gemma3ForCausalLM",
        "Gemma3ForConditionalGeneration",
    )
    model_types: ClassVar[tuple[str, ...]] = ("gemma3_text", "gemma3")
    config_type: ClassVar[type[Config]] = Gemma3Config
    prefixes = ("model.", "language_model.model.", "model.language_model.", "")
    qk_norms = ("q_norm", "k_norm")

    def __init__(self, config: Gemma3Config, load: Loader, max_model_len: int) -> None:
        super().__init__(config, load, max_model_len)
        self.embedding_scale = rounded_root(self.hidden_size, self.ops)

    def embed(self, rows: Rows) -> Tensor:
        return self.shard.embed(
            self.ops, self.embedding, self.vocab_size, rows, self.embedding_scale
        )

    def load_block(self, load: Loader, name: str, layer: int) -> Block:
        def norm(part: str) -> Norm:
            return self.config.load_norm(load, f"{name}.{part}_layernorm")

        return SandwichBlock(
            mixer_norm=norm("input"),
            mixer=self.load_attention(load, f"{name}.self_attn", layer),
            attended_norm=norm("post_attention"),
            mlp_norm=norm("pre_feedforward"),
            mlp=self.load_mlp(load, name, layer),
            mlp_output_norm=norm("post_feedforward"),
        )
