"""GraniteMoE: experts in every layer, and factors on the embedding, the branches and the logits.

No factor is multiplied into a matrix, since that would round its weights a second time.
"""

from dataclasses import replace

from torch import Tensor

from surefoot.backends.ops import Routing, Rows
from surefoot.models.families.llama import Llama, LlamaConfig
from surefoot.models.layers.blocks import Block, Mixture
from surefoot.models.layers.experts import check_routing, load_experts, load_stacked_experts
from surefoot.models.loader import Loader
from surefoot.models.model import Factor, Size


class GraniteMoeConfig(LlamaConfig, kw_only=True):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2
    embedding_multiplier: Factor = 1.0
    attention_multiplier: Factor = 1.0
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0

    def __post_init__(self) -> None:
        if self.attention_bias and self.residual_multiplier != 1:
            raise ValueError("attention_bias is not supported with a residual_multiplier")
        check_routing(self.routing(), self.num_local_experts)
        super().__post_init__()

    def logit_scale_and_cap(self) -> tuple[float, float | None]:
        return 1 / self.logits_scaling, None

    def attention_scale(self) -> float:
        return self.attention_multiplier / self.residual_multiplier**2  # See `load_block`.

    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok, renormalize=True, scale=self.residual_multiplier)


class GraniteMoe(Llama):
    architectures = ("GraniteMoeForCausalLM",)
    model_types = ("granitemoe",)
    config_type = GraniteMoeConfig
    config: GraniteMoeConfig

    def embed(self, rows: Rows) -> Tensor:
        scale = self.config.embedding_multiplier
        return self.shard.embed(self.ops, self.embedding, self.vocab_size, rows, scale)

    def load_block(self, load: Loader, name: str, layer: int) -> Block:
        # A factor on the attention's input scales its values, and so its output. It also scales
        # the queries and keys, which `attention_scale` undoes.
        block = super().load_block(load, name, layer)
        assert isinstance(block, Block)
        weight = block.mixer_norm.weight * self.config.residual_multiplier
        return replace(block, mixer_norm=replace(block.mixer_norm, weight=weight))

    def load_mlp(self, load: Loader, block: str, layer: int) -> Mixture:
        config, name = self.config, f"{block}.block_sparse_moe"
        count, width = config.num_local_experts, config.intermediate_size
        if load.has(router := f"{name}.router.layer"):
            names = f"{name}.input_linear.weight", f"{name}.output_linear.weight"
            experts = load_stacked_experts(load, config, *names, count, width)
        else:  # The names that transformers has in memory.
            router = f"{name}.router"
            experts = load_experts(load, config, f"{name}.experts", count, width)
        matrix = load.linear({router: count}, self.hidden_size, quantize=False)
        return Mixture(matrix, config.routing(), experts)
