"""Mixtral: Mistral with a mixture of experts in every layer."""

from surefoot.backends.ops import Routing
from surefoot.models.families.llama import Llama
from surefoot.models.families.mistral import MistralConfig
from surefoot.models.layers.blocks import Mixture
from surefoot.models.layers.experts import load_mixture
from surefoot.models.loader import Loader
from surefoot.models.model import Length, Positive, Size


class MixtralConfig(MistralConfig, kw_only=True):
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1_000_000.0
    sliding_window: Length | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def __post_init__(self) -> None:
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok is more than the number of experts")
        super().__post_init__()


class Mixtral(Llama):
    architectures = ("MixtralForCausalLM",)
    model_types = ("mixtral",)
    config_type = MixtralConfig
    config: MixtralConfig

    def load_mlp(self, load: Loader, block: str, layer: int) -> Mixture:
        return load_mixture(
            load,
            self.config,
            load.prefix(".gate", f"{block}.block_sparse_moe", f"{block}.mlp"),
            count=self.config.num_local_experts,
            width=self.config.intermediate_size,
            routing=Routing(self.config.num_experts_per_tok, renormalize=True),
        )
