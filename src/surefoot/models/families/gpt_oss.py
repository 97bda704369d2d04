"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from dataclasses import replace
from typing import Any

import msgspec

from surefoot.backends.ops import Experts, Routing
from surefoot.models.families.llama import Llama, WindowedConfig
from surefoot.models.layers.blocks import Mixture, SelfAttention
from surefoot.models.layers.experts import check_routing, load_experts
from surefoot.models.layers.projections import JoinedExperts
from surefoot.models.loader import Loader
from surefoot.models.model import Count, Length, Positive, Size

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class GptOssConfig(WindowedConfig, kw_only=True):
    vocab_size: Size = 201088
    hidden_size: Size = 2880
    intermediate_size: Size = 2880
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    head_dim: Size | None = 64
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    max_position_embeddings: Length = 131072
    rope_theta: Positive = 150_000.0
    sliding_window: Length | None = 128
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0

    def __post_init__(self) -> None:
        if (self.swiglu_alpha, self.swiglu_limit) != (1.702, 7.0):  # The kernels' constants.
            raise ValueError("swiglu_alpha must be 1.702, and swiglu_limit 7")
        check_routing(self.routing(), self.num_local_experts)
        super().__post_init__()

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def rope_settings(self, layer: int) -> dict[str, Any]:
        return super().rope_settings(layer) or _YARN

    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok, renormalize=True)


class GptOss(Llama):
    architectures = ("GptOssForCausalLM",)
    model_types = ("gpt_oss",)
    config_type = GptOssConfig
    config: GptOssConfig

    def load_attention(self, load: Loader, name: str, layer: int) -> SelfAttention:
        mixer, heads = super().load_attention(load, name, layer), self.config.num_attention_heads
        own, _ = load.shard.own_heads(heads, self.config.kv_heads)
        sinks = load.vector(f"{name}.sinks", heads)[own.start : own.stop].clone()
        return replace(mixer, attention=replace(mixer.attention, sinks=sinks))

    def load_mlp(self, load: Loader, block: str, layer: int) -> Mixture:
        parts = {f"{block}.mlp.router": self.config.num_local_experts}
        router = load.linear(parts, self.hidden_size, bias=True, quantize=False)
        experts = self.load_experts(load, f"{block}.mlp.experts")
        return Mixture(router, self.config.routing(), experts)

    def load_experts(self, load: Loader, name: str) -> JoinedExperts:
        config, hidden = self.config, self.hidden_size
        count, width = config.num_local_experts, config.intermediate_size
        if load.sites:
            load.sites.interleaved = True
        if load.has(f"{name}.0.gate_proj"):  # llm-compressor takes the experts apart.
            mlp = msgspec.structs.replace(config, hidden_act="swigluoai", mlp_bias=True)
            return load_experts(load, mlp, name, count, width)
        inner, outputs = load.shard.cut(width), load.shard.cut(hidden)
        ups = load.stacked_linears(
            f"{name}.gate_up_proj",
            (count, 2 * width, hidden),
            bias=True,
            activation="clamped_swiglu",
            gated=True,
            interleaved=True,
            transposed=True,
            rows=inner.indices,
        )
        downs = load.stacked_linears(
            f"{name}.down_proj",
            (count, hidden, width),
            bias=True,
            transposed=True,
            rows=outputs.indices,
        )
        return JoinedExperts(Experts(ups, downs), inner, outputs)
