"""GLM-4.5 to 4.7: partial rope, then sigmoid-routed experts and a shared one in most layers."""

from typing import ClassVar

from surefoot.backends.ops import Routing
from surefoot.models.families.llama import Llama, LlamaConfig, load_gated_mlp
from surefoot.models.layers.blocks import Mixture, Mlp
from surefoot.models.layers.experts import check_routing, load_mixture
from surefoot.models.loader import Loader
from surefoot.models.model import Count, Length, Positive, Size


class Glm4MoeConfig(LlamaConfig, kw_only=True):
    vocab_size: Size = 151552
    intermediate_size: Size = 10944
    num_hidden_layers: Count = 46
    num_attention_heads: Count = 96
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: Length = 131072
    partial_rotary_factor: Positive | None = 0.5
    use_qk_norm: bool = False

    first_k_dense_replace: int = 1  # How many layers have an MLP in place of experts.
    n_routed_experts: Size = 128
    n_shared_experts: Count = 1
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 1408
    norm_topk_prob: bool = True
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1.0

    def __post_init__(self) -> None:
        check_routing(self.routing(), self.n_routed_experts)
        super().__post_init__()

    def max_ranks(self) -> int:
        return min(super().max_ranks(), self.moe_intermediate_size)

    def routing(self) -> Routing:
        groups, scale = (self.n_group, self.topk_group), self.routed_scaling_factor
        return Routing(
            self.num_experts_per_tok, self.norm_topk_prob, "sigmoid", None, *groups, scale
        )


class Glm4Moe(Llama):
    architectures = ("Glm4MoeForCausalLM",)
    model_types: ClassVar[tuple[str, ...]] = ("glm4_moe",)
    config_type = Glm4MoeConfig
    config: Glm4MoeConfig
    qk_norms = ("q_norm", "k_norm")

    def has_qk_norms(self) -> bool:
        return self.config.use_qk_norm

    def has_out_bias(self) -> bool:
        return False

    def load_mlp(self, load: Loader, block: str, layer: int) -> Mlp | Mixture:
        config, name, width = self.config, f"{block}.mlp", self.config.moe_intermediate_size
        if layer < config.first_k_dense_replace:
            return super().load_mlp(load, block, layer)
        shared = f"{name}.shared_experts", width * config.n_shared_experts
        return load_mixture(
            load,
            config,
            name,
            count=config.n_routed_experts,
            width=width,
            routing=config.routing(),
            shared=load_gated_mlp(load, config, *shared),
        )
