"""Qwen3.5 to 3.8 with a mixture of experts, beside which a gated shared expert runs."""

from typing import ClassVar

from surefoot.backends.ops import Routing
from surefoot.models.families.llama import load_gated_mlp
from surefoot.models.families.qwen3_5 import Qwen35, Qwen35Config
from surefoot.models.layers.blocks import Mixture, Mlp
from surefoot.models.layers.experts import load_mixture
from surefoot.models.loader import Loader
from surefoot.models.model import Config, Count, Size


class Qwen35MoeConfig(Qwen35Config, kw_only=True):
    hidden_size: Size = 2048
    num_hidden_layers: Count = 40
    num_key_value_heads: Count | None = 2
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def __post_init__(self) -> None:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is more than the number of experts")
        super().__post_init__()

    def max_ranks(self) -> int:
        widths = self.moe_intermediate_size, self.shared_expert_intermediate_size
        return min(super().max_ranks(), *widths)

    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok, renormalize=True)


class Qwen35Moe(Qwen35):
    architectures: ClassVar[tuple[str, ...]] = (
        "Qwen3_5MoeForConditionalGeneration",
        "Qwen3_5MoeForCausalLM",
    )
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_moe_text", "qwen3_5_moe")
    config_type: ClassVar[type[Config]] = Qwen35MoeConfig
    config: Qwen35MoeConfig

    def load_mlp(self, load: Loader, block: str, layer: int) -> Mlp | Mixture:
        config, name = self.config, f"{block}.mlp"
        gate, width = {f"{name}.shared_expert_gate": 1}, config.shared_expert_intermediate_size
        return load_mixture(
            load,
            config,
            name,
            count=config.num_experts,
            width=config.moe_intermediate_size,
            routing=config.routing(),
            shared=load_gated_mlp(load, config, f"{name}.shared_expert", width),
            shared_gate=load.linear(gate, self.hidden_size, activation="sigmoid", quantize=False),
        )
