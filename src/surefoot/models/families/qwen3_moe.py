"""Qwen3 with a mixture of experts in some or all layers."""

from typing import ClassVar

from surefoot.backends.ops import Routing
from surefoot.models.families.llama import Llama
from surefoot.models.families.qwen2 import Qwen2Config
from surefoot.models.layers.blocks import Mixture, Mlp
from surefoot.models.layers.experts import load_mixture
from surefoot.models.loader import Loader
from surefoot.models.model import Count, Size


class Qwen3MoeConfig(Qwen2Config, kw_only=True):
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: Count = 24
    num_key_value_heads: Count | None = 4
    num_experts: Size = 128
    num_local_experts: Size | None = None  # A later name for the same.
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        self.num_experts = self.num_local_experts or self.num_experts
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is more than the number of experts")
        super().__post_init__()

    def max_ranks(self) -> int:
        return min(super().max_ranks(), self.moe_intermediate_size)

    def slides_by_default(self, layer: int) -> bool:
        return True


class Qwen3Moe(Llama):
    architectures = ("Qwen3MoeForCausalLM",)
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_moe",)
    config_type = Qwen3MoeConfig
    config: Qwen3MoeConfig
    qk_norms = ("q_norm", "k_norm")

    def load_mlp(self, load: Loader, block: str, layer: int) -> Mlp | Mixture:
        config = self.config
        if (layer + 1) % config.decoder_sparse_step or layer in (config.mlp_only_layers or ()):
            return super().load_mlp(load, block, layer)
        return load_mixture(
            load,
            config,
            f"{block}.mlp",
            count=config.num_experts,
            width=config.moe_intermediate_size,
            routing=Routing(config.num_experts_per_tok, config.norm_topk_prob),
        )
