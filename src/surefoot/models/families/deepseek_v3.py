"""DeepSeek-V3 and R1: latent attention, and experts like GLM-4.5's."""

import math
from dataclasses import replace
from typing import Literal

import torch

from surefoot.models.families.glm4_moe import Glm4Moe, Glm4MoeConfig
from surefoot.models.layers.blocks import Norm
from surefoot.models.layers.latent import Compression, LatentAttention
from surefoot.models.loader import Loader
from surefoot.models.model import Count, Length, Positive, Size
from surefoot.models.shard import head_indices

_LATENT_EPS = 1e-6  # The norms within attention ignore `rms_norm_eps`.


class DeepseekV3Config(Glm4MoeConfig, kw_only=True):
    vocab_size: Size = 129280
    hidden_size: Size = 7168
    intermediate_size: Size = 18432
    num_hidden_layers: Count = 61
    num_attention_heads: Count = 128
    num_key_value_heads: Count | None = None
    rms_norm_eps: Positive = 1e-6
    max_position_embeddings: Length = 4096
    partial_rotary_factor: Positive | None = None

    q_lora_rank: Size | None = 1536
    kv_lora_rank: Count = 512
    qk_rope_head_dim: Count = 64
    qk_nope_head_dim: Count = 128
    v_head_dim: Count = 128
    rope_interleave: bool = True

    first_k_dense_replace: int = 3
    n_routed_experts: Size = 256
    moe_intermediate_size: Size = 2048
    n_group: Size = 8
    topk_group: Size = 4
    routed_scaling_factor: Positive = 2.5
    # DeepSeek's own code knows other values of these, and transformers ignores them.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    @property
    def head_size(self) -> int:
        """Of the part that is rotated."""
        return self.qk_rope_head_dim

    def attention_scale(self) -> float:
        """YaRN's `mscale_all_dim` sharpens the whole score, and not only its rotated part."""
        rope = self.rope(0)
        growth = 0 if rope.rope_type == "default" else math.log(max(rope.scaling_factor, 1))
        size = self.qk_nope_head_dim + self.qk_rope_head_dim
        return (1 + 0.1 * rope.mscale_all_dim * growth) ** 2 / math.sqrt(size)


class DeepseekV3(Glm4Moe):
    architectures = ("DeepseekV3ForCausalLM",)
    model_types = ("deepseek_v3",)
    config_type = DeepseekV3Config
    config: DeepseekV3Config

    def load_mixer(self, load: Loader, block: str, layer: int) -> LatentAttention:
        config, name, hidden = self.config, f"{block}.self_attn", self.hidden_size
        heads, rank, bias = config.num_attention_heads, config.kv_lora_rank, config.attention_bias
        plain, rotated, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        own, _ = load.shard.own_heads(heads, heads)
        # The attention op pairs a head's two halves, so interleaved pairs are sorted into those.
        pairs = torch.arange(rotated)
        pairs = pairs.view(-1, 2).T.flatten() if config.rope_interleave else pairs

        def compression(parts: dict[str, int], norm: str, size: int) -> Compression:
            matrix = load.linear(parts, hidden, bias=bias, rows=torch.arange(size))
            return Compression(
                matrix, Norm(load.vector(f"{name}.{norm}.weight", size), _LATENT_EPS)
            )

        query_input, q_rank = None, config.q_lora_rank
        if q_rank:
            query_input = compression({f"{name}.q_a_proj": q_rank}, "q_a_layernorm", q_rank)
        q = {f"{name}.q_b_proj" if q_rank else f"{name}.q_proj": heads * (plain + rotated)}
        q_rows = head_indices(own, plain + rotated).view(len(own), -1)
        kv_a = {f"{name}.kv_a_proj_with_mqa": rank + rotated}
        kv_b = f"{name}.kv_b_proj", heads * (plain + value), rank
        kv_rows = head_indices(own, plain + value).view(len(own), -1)
        whole = config.attention(layer, self.rotations, None, None)
        results = load.shard.cut_heads(heads, heads, value)
        return LatentAttention(
            query_input,
            rope_queries=load.linear(q, q_rank or hidden, rows=q_rows[:, plain + pairs].flatten()),
            plain_queries=load.linear(q, q_rank or hidden, rows=q_rows[:, :plain].flatten()),
            into_latent=load.per_head(*kv_b, kv_rows[:, :plain], transpose=True),
            rope_key=load.linear(kv_a, hidden, bias=bias, rows=rank + pairs),
            latent=compression(kv_a, "kv_a_layernorm", rank),
            attention=replace(whole, heads=len(own), kv_heads=1, latent_dim=rank),
            from_latent=load.per_head(*kv_b, kv_rows[:, plain:]),
            out=load.projection(f"{name}.o_proj", hidden, results, bias=bias),
        )
