"""Nemotron-H and Nemotron 3: each layer is only Mamba2, attention, an MLP or a mixture of experts.

Attention has no rope, and MLPs have no gate.
"""

import math
from functools import partial
from typing import Annotated, Literal

import torch
from msgspec import Meta

from surefoot.backends.ops import Experts, LinearAttention, Routing
from surefoot.models.families.llama import Llama, LlamaConfig
from surefoot.models.layers.blocks import AnyBlock, FeedForwardBlock, MixerBlock, Mixture, Mlp, Norm
from surefoot.models.layers.experts import as_experts, check_routing, load_router
from surefoot.models.layers.mlp import load_mlp
from surefoot.models.layers.projections import JoinedExperts
from surefoot.models.layers.recurrent import GatedLinearAttention, load_convolution, load_decay
from surefoot.models.layers.rope import Rope
from surefoot.models.loader import Loader
from surefoot.models.model import MAX_COUNT, Count, Length, Positive, Size, activation
from surefoot.models.shard import head_indices

_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*"}
_LETTERS |= {"mlp": "-", "moe": "E"}
_LayerType = Literal["linear_attention", "mamba", "full_attention", "attention", "mlp", "moe"]


class NemotronHConfig(LlamaConfig, kw_only=True):
    vocab_size: Size = 131072
    intermediate_size: Size = 21504
    num_key_value_heads: Count | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Length = 4096
    layer_norm_epsilon: Positive = 1e-5
    mlp_hidden_act: str = "relu2"
    hybrid_override_pattern: Annotated[str, Meta(pattern=r"^[M*E-]+\Z")] = "ME*-"
    layers_block_type: list[_LayerType] | None = None  # The newer spelling.

    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    ssm_state_size: Count = 128
    n_groups: Count = 8
    conv_kernel: Count = 4
    mamba_hidden_act: str = "silu"
    time_step_limit: tuple[float, float] = (0.0, math.inf)
    use_conv_bias: bool = True
    use_bias: bool = False

    n_routed_experts: Size = 8
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    norm_topk_prob: bool = True
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1.0

    def __post_init__(self) -> None:
        if self.layers_block_type:
            self.hybrid_override_pattern = "".join(
                map(_LETTERS.__getitem__, self.layers_block_type)
            )
        self.num_hidden_layers = len(pattern := self.hybrid_override_pattern)
        self.rms_norm_eps, self.hidden_act = self.layer_norm_epsilon, self.mlp_hidden_act
        if len(pattern) > MAX_COUNT or not {"M", "*"} & set(pattern):
            raise ValueError(f"there must be at most {MAX_COUNT} layers, with Mamba2 or attention")
        if self.mamba_num_heads % self.n_groups:
            raise ValueError("mamba_num_heads must be a multiple of n_groups")
        if not 0 <= self.time_step_limit[0] <= self.time_step_limit[1]:
            raise ValueError("time_step_limit must be a range of positive numbers")
        activation(self.mamba_hidden_act)
        check_routing(self.routing(), self.n_routed_experts)
        super().__post_init__()

    def context_length(self) -> int:
        return self.max_position_embeddings

    def max_ranks(self) -> int:
        widths = self.moe_intermediate_size, self.moe_shared_expert_intermediate_size
        return min(
            super().max_ranks(), self.mamba_num_heads, self.moe_latent_size or MAX_COUNT, *widths
        )

    def ropes(self) -> list[Rope]:
        return []

    def has_rope(self, layer: int) -> bool:
        return False

    def routing(self) -> Routing:
        groups, scale = (self.n_group, self.topk_group), self.routed_scaling_factor
        return Routing(
            self.num_experts_per_tok, self.norm_topk_prob, "sigmoid", None, *groups, scale
        )


class NemotronH(Llama):
    architectures = ("NemotronHForCausalLM",)
    model_types = ("nemotron_h",)
    config_type = NemotronHConfig
    config: NemotronHConfig
    prefixes = ("backbone.", "model.", "")
    embedding_name = "embeddings"
    norm_name = "norm_f"

    def load_block(self, load: Loader, name: str, layer: int) -> AnyBlock:
        return self.load_block_of_kind(load, name, self.config.hybrid_override_pattern[layer])

    def load_block_of_kind(self, load: Loader, name: str, letter: str) -> AnyBlock:
        config, part = self.config, f"{name}.mixer"
        norm = config.load_norm(load, f"{name}.norm")
        match letter:
            case "M":
                return MixerBlock(norm, self._load_mamba(load, part))
            case "*":
                return MixerBlock(norm, self.load_attention(load, part, layer=0))
            case "E":
                return FeedForwardBlock(norm, self._load_mixture(load, part))
        mlp = self._load_mlp(
            load, part, self.hidden_size, config.intermediate_size, config.mlp_bias
        )
        return FeedForwardBlock(norm, mlp)

    def _load_mamba(self, load: Loader, name: str) -> GatedLinearAttention:
        config, count, size = self.config, self.config.mamba_num_heads, self.config.mamba_head_dim
        width, states = count * size, config.n_groups * config.ssm_state_size
        # The norm spans a group, so ranks that share one each compute all of it.
        own, groups = load.shard.own_heads(count, config.n_groups)
        heads = head_indices(groups, count // config.n_groups)
        values = head_indices(groups, width // config.n_groups)
        norm = load.vector(f"{name}.norm.weight", width)
        results = load.shard.cut_heads(count, config.n_groups, size)
        first = results.own.start - int(values[0])
        kept = slice(first, first + len(own) * size) if len(own) < len(heads) else None

        # in_proj holds the output gate, x, B, C and dt. As q, k and v, the op takes C, B and x.
        b = width + head_indices(groups, config.ssm_state_size)
        channels, all_channels = torch.cat([b + states, b, values]), width + 2 * states
        in_proj = partial(
            load.linear,
            {f"{name}.in_proj": width + all_channels + count},
            self.hidden_size,
            bias=config.use_bias,
        )
        shape, then = (all_channels, config.conv_kernel), activation(config.mamba_hidden_act)
        sizes = len(heads), len(groups), config.ssm_state_size, size
        decay, d = load_decay(load, name, count, heads), load.vector(f"{name}.D", count)[heads]
        return GatedLinearAttention(
            in_proj(rows=width + channels),
            in_proj(rows=width + all_channels + heads, quantize=False),
            in_proj(rows=values, activation="silu"),
            load_convolution(
                load, f"{name}.conv1d", *shape, channels, bias=config.use_conv_bias, activation=then
            ),
            LinearAttention("mamba2", *sizes, *decay, d, config.time_step_limit),
            Norm(norm[values], config.rms_norm_eps),
            load.projection(f"{name}.out_proj", self.hidden_size, results, bias=config.use_bias),
            kept,
        )

    def _load_mlp(
        self, load: Loader, name: str, outer: int, width: int, bias: bool, expert: bool = False
    ) -> Mlp:
        up, down, then = f"{name}.up_proj", f"{name}.down_proj", self.config.hidden_act
        return load_mlp(load, up, down, (outer, width, outer), then, bias=bias, expert=expert)

    def _load_mixture(self, load: Loader, name: str) -> Mixture:
        config, hidden, bias = self.config, self.hidden_size, self.config.mlp_bias
        latent, width = None, config.moe_shared_expert_intermediate_size
        if size := config.moe_latent_size:
            into, back = {f"{name}.fc1_latent_proj": size}, {f"{name}.fc2_latent_proj": hidden}
            latent = load.linear(into, hidden, bias=bias), load.linear(back, size, bias=bias)
        return Mixture(
            *load_router(load, name, config.n_routed_experts, hidden, config.routing()),
            self._load_experts(load, f"{name}.experts", size or hidden),
            shared=self._load_mlp(load, f"{name}.shared_experts", hidden, width, bias),
            latent=latent,
        )

    def _load_experts(self, load: Loader, name: str, outer: int) -> JoinedExperts:
        count, width = self.config.n_routed_experts, self.config.moe_intermediate_size
        if not load.has(up := f"{name}.up_proj"):
            mlp = partial(self._load_mlp, load, outer=outer, width=width, bias=False, expert=True)
            return as_experts([mlp(f"{name}.{i}") for i in range(count)])
        inner, outputs = load.shard.cut(width), load.shard.cut(outer)
        then, down = activation(self.config.hidden_act), f"{name}.down_proj"
        ups = load.stacked_linears(up, (count, width, outer), activation=then, rows=inner.indices)
        downs = load.stacked_linears(down, (count, outer, width), rows=outputs.indices)
        return JoinedExperts(Experts(ups, downs), inner, outputs)
